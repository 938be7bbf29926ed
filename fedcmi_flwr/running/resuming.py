"""Which ledger holds a plan's study, and what it still lacks."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import FORMAT, Ledger, LedgerWriter, Manifest, PointEntry
from fedcmi_flwr.ledger.outputs import check_outside_ledgers
from fedcmi_flwr.ledger.rebuilding import run_files, why_not_rebuilt
from fedcmi_flwr.ledger.store import PILOT
from fedcmi_flwr.running import margins
from fedcmi_flwr.running.recipe import P, Plan, RunId
from fedcmi_flwr.study import identity
from fedcmi_flwr.wire.events import Event, Listener

REBUILT = (
    "The manifest of {} was lost, and is rebuilt: its runs are of these keys, data and code. They "
    "cannot show whether a library, or a file that your code reads, has changed since."
)


def with_ledger(plan: P, *, is_pilot: bool = False) -> P:
    """Without --out, use ledgers/NAME, NAME-2 and so on: the first that is free or this study's.

    A tuned study is known by its pilot runs, since its own values follow from those.
    """
    if plan.job.out:
        check_outside_ledgers(Path(plan.job.out))
        return plan

    def fits(path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        try:
            if (path / PILOT).exists():
                return is_pilot and fits(path / PILOT)
            if (ledger := Ledger.find(path)) is None:
                return Ledger.is_free(path) or not why_not_rebuilt(path, plan.manifest)
        except (InputError, OSError):  # of a later format, or not ours to read
            return False
        return ledger.manifest.format == FORMAT and not _difference(ledger.manifest, plan.manifest)

    name = plan.manifest.name
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    out = next(filter(fits, (Path("ledgers", name).absolute() for name in names)))
    return plan.at(out)


@contextmanager
def open_ledger(plan: Plan, listener: Listener) -> Iterator[LedgerWriter]:
    """Create or reopen the plan's ledger, and hold its lock."""
    path = Path(plan.job.out)
    is_lost = bool(run_files(path)) and not Ledger.find(path)
    with LedgerWriter.open(path, plan.manifest, partial(_merge, plan)) as ledger:
        for file in ledger.remove_damaged():
            listener(Event("note", f"{file} was damaged, so its work is done again"))
        if is_lost:
            listener(Event("note", REBUILT.format(path)))
        yield ledger


def preview_ledger(plan: Plan) -> Ledger:
    """Return the ledger as `open_ledger` would leave it, without writing."""
    path = Path(plan.job.out)
    ledger = Ledger.find(path) or (Ledger.rebuilt(path, plan.manifest) if run_files(path) else None)
    return Ledger(path, _merge(plan, ledger) if ledger else plan.manifest)


def pending(plan: Plan, ledger: LedgerWriter, listener: Listener) -> list[RunId]:
    """Return the runs to train, after any interim analysis that is due."""
    runs = unfinished(plan, ledger)
    while margins.analyze_interim(ledger, {point for point, _ in runs}, listener):
        runs = unfinished(plan, ledger)
    return runs


def unfinished(plan: Plan, ledger: Ledger) -> list[RunId]:
    """Return the runs that the ledger lacks, of those that have been asked for so far."""
    entries = enumerate(ledger.manifest.points)
    return [
        (point, run) for point, entry in entries for run in _lacking(plan, ledger, point, entry)
    ]


def further(plan: Plan, ledger: Ledger) -> list[RunId]:
    """Return the runs that a margin may yet ask for."""
    return [
        (point, run)
        for point, entry in enumerate(ledger.manifest.points)
        if margins.is_open(entry)
        for run in range(entry.runs, plan.most_runs[point])
    ]


def _lacking(plan: Plan, ledger: Ledger, point: int, entry: PointEntry) -> list[int]:
    """List a point's runs to train. One whose weights are asked for only now is trained again."""
    study, done = plan.job.study_file.points[point].study, set(ledger.finished(point))
    for run in list(filter(study.evaluate.keeps_weights, done)):
        if not ledger.model_file(point, run).is_file() and not ledger.why_diverged(point, run):
            done.remove(run)
    count = entry.runs if study.design.margin else plan.most_runs[point]
    return [run for run in range(count) if run not in done]


def _merge(plan: Plan, ledger: Ledger) -> Manifest:
    """Add what the ledger must remember to the plan's manifest, or refuse another study."""
    stored, wanted = ledger.manifest, plan.manifest
    if stored.format != FORMAT:
        raise InputError(
            f"{ledger.path} has format {stored.format}, and only format {FORMAT} can be resumed. "
            "`fedcmi analyze`, `report` and `export` still read it. To train, choose a new --out."
        )
    if difference := _difference(stored, wanted):
        raise InputError(
            f"{ledger.path} holds a different study: {difference}. Choose a new --out."
        )
    points = []
    for point, new in enumerate(margins.carry_over(ledger, wanted.points)):
        old = stored.points[point]
        why = plan.why_not_resumed(point, old)
        if why and (margins.is_open(new) or _lacking(plan, ledger, point, new)):
            raise InputError(f"{ledger.path} {why}. Choose a new --out.")
        facts = replace(
            new.facts,
            fingerprint=old.facts.fingerprint | new.facts.fingerprint,
            trial=old.facts.trial | new.facts.trial,
            trainer=old.facts.trainer,
        )
        points.append(replace(new, facts=facts, digest=old.digest))
    versions = dict(stored.versions)
    for name, version in wanted.versions.items():
        earlier = versions[name].split(", ") if name in versions else []
        versions[name] = ", ".join(dict.fromkeys([*earlier, version]))
    return replace(wanted, points=points, versions=versions)


def _difference(stored: Manifest, wanted: Manifest) -> str | None:
    """Describe the first way in which `wanted` is another study."""
    if len(stored.points) != len(wanted.points):
        return f"it has {len(stored.points)} points, not {len(wanted.points)}"
    for old, new in zip(stored.points, wanted.points, strict=True):
        if difference := identity.difference(old.identity, new.identity):
            return difference
        if _contradict(old.facts.fingerprint, new.facts.fingerprint):
            return "its untrained model is another, as after a change in a library or a checkpoint"
        if _contradict(old.facts.trial, new.facts.trial):
            return "your functions trained otherwise, as after a change in a file that they read"
        if list(old.facts.losses) != list(new.facts.losses):
            return f"its losses are {', '.join(old.facts.losses)}"
    return None


def _contradict(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    return any(old[name] != new[name] for name in old.keys() & new.keys())
