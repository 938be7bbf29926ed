"""Paired differences between points that trained on the same draws."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.ledger import Ledger, PointEntry, Role
from fedcmi_flwr.results import beyond
from fedcmi_flwr.results.objects import Comparison, Estimates, PointResult, spell
from fedcmi_flwr.results.records import site_risks
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import Selection, record_names, select


def compare(ledger: Ledger, points: Sequence[PointResult]) -> Iterator[Comparison]:
    """Compare each point with the first of the earlier points that differ from it least."""
    alike = list(map(pairing, ledger.manifest.points, points))
    for index, point in enumerate(points):
        earlier = [p for p in points[:index] if p.runs and alike[p.point] == alike[index]]
        if not earlier:
            continue
        baseline = min(earlier, key=lambda other: len(changes(other, point)))
        if runs := set(point._run_risks.index) & set(baseline._run_risks.index):
            new, old = (selection_of(each, ledger, runs) for each in (point, baseline))
            change = paired_risks(new, old)
            yield Comparison(
                point=index,
                baseline=baseline.point,
                changes=changes(baseline, point),
                runs=len(runs),
                risk=change.risk,
                gap=change.gap,
                beyond_pool=_beyond_pool(new, old, change),
                these_sites=_these_sites(new, old),
            )


def paired_risks(new: Selection, old: Selection) -> Risks:
    """Return one point's risks less another's, on the same runs.

    Without the records, the difference leaves room for as large a loss as either point has. Two
    similar models differ by far less than that, and so get a narrower interval here.
    """
    change = risks_of(new) - risks_of(old)
    if not change.unobserved.largest:
        return change
    largest = 0.0
    for new_run, old_run in zip(new.runs, old.runs, strict=True):
        _, new_rows, old_rows = np.intersect1d(
            record_names(new_run), record_names(old_run), return_indices=True
        )
        differences = new.losses(new_run)[new_rows].astype(float) - old.losses(old_run)[old_rows]
        held_out = new_run.table.role[new_rows] != Role.TRAIN
        largest = max(largest, float(np.abs(differences[held_out]).max(initial=0)))
    return replace(change, unobserved=replace(change.unobserved, largest=largest))


def _beyond_pool(new: Selection, old: Selection, change: Risks) -> dict[str, Estimates] | None:
    if not (pool := new.facts.pool):
        return None
    new_means, old_means = (ClientMeans.of(each).of_pool(len(pool)) for each in (new, old))
    return beyond.change(new_means - old_means, change)


def _these_sites(new: Selection, old: Selection) -> dict[str, Estimates] | None:
    new_risks, old_risks = site_risks(new), site_risks(old)
    if new_risks is None or old_risks is None:
        return None
    change = new_risks - old_risks
    return {"risk": change.risk, "gap": change.gap}


def selection_of(point: PointResult, ledger: Ledger, runs: set[int] | None = None) -> Selection:
    """A point's runs, or some of them. It keeps no losses, so they are read again."""
    every = select(ledger, point.point, point.loss, point.round)
    wanted = runs or set(point._run_risks.index)
    return replace(every, runs=[run for run in every.runs if run.index in wanted])


def pairing(entry: PointEntry, point: PointResult) -> tuple[Any, ...]:
    """Everything that decides a run's records and its bits, and the loss that is analysed."""
    study = entry.study
    how_long = "runs", "blocks", "margin", "max_runs"
    design = {k: v for k, v in study["design"].items() if k not in how_long}
    loss = point.loss, bool(study["model"].get("losses"))  # an own `error` is not ours
    return study["seed"], entry.facts.data_hash, study["population"], design, loss


def changes(baseline: PointResult, point: PointResult) -> dict[str, list[Any]]:
    pairs = {key: [baseline.settings.get(key), value] for key, value in point.settings.items()}
    # A table that one sweep gives in part, and another leaves at its defaults, is one setting.
    differ = {key: (old, new) for key, (old, new) in pairs.items() if old != new}
    return {key: [old, new] for key, (old, new) in differ.items() if spell(old) != spell(new)}
