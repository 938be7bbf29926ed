"""`[tune]`: pilot runs choose each point's values, on data that the study then leaves out.

The pilot runs are a study like any other, with a point for each candidate. Their ledger lies inside
the study's own. So they resume, and any recipe can train them.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.nesting import combinations, dig
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.ledger.store import PILOT
from fedcmi_flwr.running import resuming
from fedcmi_flwr.running.recipe import P, Recipe
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.study.identity import digest_of
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Point, Study
from fedcmi_flwr.wire.events import Event, Listener


def is_tuned(job: Job) -> bool:
    return any(point.grid for point in job.study_file.points)


def plan_pilot(recipe: Recipe[P], job: Job, listener: Listener) -> tuple[P, P]:
    """Plan the study with its first candidates, and its pilot runs. So both are checked early."""
    first = recipe.plan(
        _with_points(job, list(map(_without_grid, job.study_file.points))), listener
    )
    points = [
        Point(settings=point.settings | values, study=_as_pilot(study))
        for point in job.study_file.points
        for values, study in zip(combinations(point.grid), point.candidates, strict=False)
    ]
    pilot = recipe.plan(_with_points(job, points, panels=[]), _without_notes(listener))
    study_digest = digest_of({"points": [entry.digest for entry in first.manifest.points]})
    entries = [_for_study(entry, study_digest) for entry in pilot.manifest.points]
    for point, trials in _trials(job):
        if any(pilot.records_digest(t) != first.records_digest(point) for t in trials):
            keys = " or ".join(job.study_file.points[point].grid)
            raise InputError(f"tune: {keys} changes the clients' records, so it cannot be tuned")
    pilot = resuming.with_ledger(_with_entries(pilot, entries), is_pilot=True)
    out = Path(pilot.job.out)
    if (stored := Ledger.find(out)) and not any(entry.tuned for entry in stored.manifest.points):
        raise InputError(f"{out} holds a different study: it is not tuned. Choose a new --out.")
    return first.at(out), pilot.at(out / PILOT)


def plan_tuned(recipe: Recipe[P], job: Job, pilot: Ledger, listener: Listener) -> P:
    """Plan the study with the candidates that did best in the finished pilot runs."""
    from fedcmi_flwr.results.tuning import best_candidate  # scipy is slow to import

    file, tuned = job.study_file, dict[int, dict[str, Any]]()
    settings = [point.settings for point in file.points]
    names = Names.of(file.names, settings)
    labels = names.of_points(settings, [panel.model_dump() for panel in file.panels])
    points = list(map(_without_grid, file.points))
    for index, trials in _trials(job):
        point = file.points[index]
        where = f" at {labels[index] or names.describe(point.settings)}" if point.settings else ""
        if (best := best_candidate(pilot, trials)) is None:
            raise RunError(
                f"tune: every candidate diverged{where}. Try lower rates, in a new ledger. For the "
                f"reasons, run `fedcmi analyze {pilot.path}`."
            )
        tuned[index] = combinations(point.grid)[best]
        points[index] = Point(settings=point.settings, study=point.candidates[best])
        listener(Event("note", f"Tuned{where}: {Names().describe(tuned[index])}"))
    plan = recipe.plan(_with_points(job, points), listener).at(pilot.path.parent)
    set_aside = {
        _data_keys(entry): len(entry.facts.pool or ()) + len(entry.facts.left_out)
        for entry in pilot.manifest.points
    }
    entries = [
        replace(
            entry,
            tuned=tuned.get(index, {}),
            grid=file.points[index].grid,
            pilot_clients=set_aside.get(_data_keys(entry), 0),
        )
        for index, entry in enumerate(plan.manifest.points)
    ]
    return _with_entries(plan, entries)


def _data_keys(entry: PointEntry) -> str:
    """Return the keys that decide how many clients are set aside."""
    keys = "data", "app.path", "app.partitions", "population.partition", "population.pool"
    return repr([dig(entry.study, key) for key in (*keys, "population.pilot")])


def _trials(job: Job) -> Iterator[tuple[int, range]]:
    """Yield each tuned point, with its candidates' positions among the pilot's points."""
    start = 0
    for index, point in enumerate(job.study_file.points):
        if point.candidates:
            yield index, range(start, start + len(point.candidates))
            start += len(point.candidates)


def _as_pilot(study: Study) -> Study:
    """Return a few independent runs of a candidate, on the data that is set aside."""
    kind = "fresh" if study.design.is_supersample else "split"
    return study.changed(
        population={"part": "pilot"},
        design={"kind": kind, "runs": study.design.pilot_runs, "margin": None},
        evaluate={"count": 1, "weights": "none"},
        compare={"baseline": None},
    )


def _for_study(entry: PointEntry, study_digest: str) -> PointEntry:
    """Tie a pilot's point to the whole study, so that it resumes only where that does."""
    identity = entry.identity | {"digest of the points to measure": study_digest}
    return replace(entry, identity=identity, digest=digest_of(identity))


def _without_grid(point: Point) -> Point:
    return Point(settings=point.settings, study=point.study)


def _with_points(job: Job, points: list[Point], **more: Any) -> Job:
    file = job.study_file.model_copy(update={"points": points, **more})
    return job.model_copy(update={"study_file": file})


def _with_entries(plan: P, entries: list[PointEntry]) -> P:
    return replace(plan, manifest=replace(plan.manifest, points=entries))


def _without_notes(listener: Listener) -> Listener:
    return lambda event: None if event.kind == "note" else listener(event)
