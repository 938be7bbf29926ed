"""Paired differences between points that trained on the same draws."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.results.objects import Comparison, PointResult
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import select


def compare(ledger: Ledger, points: Sequence[PointResult]) -> Iterator[Comparison]:
    """Compare each point with the first of the earlier points that differ from it least."""
    alike = list(map(_pairing, ledger.manifest.points, points))
    for at, point in enumerate(points):
        earlier = [p for p in points[:at] if p.runs and alike[p.point] == alike[at]]
        if not earlier:
            continue
        baseline = min(earlier, key=lambda other: len(_changes(other, point)))
        if runs := set(point._run_risks.index) & set(baseline._run_risks.index):
            change = _risks_in(runs, point, ledger) - _risks_in(runs, baseline, ledger)
            changes = _changes(baseline, point)
            yield Comparison(at, baseline.point, changes, len(runs), change.risk, change.gap)


def _risks_in(runs: set[int], point: PointResult, ledger: Ledger) -> Risks:
    """A point's risks in some of its runs. It keeps no losses, so they may be read again."""
    if len(runs) == point.runs:
        return point._risks
    every = select(ledger, point.point, point.loss, point.round)
    return risks_of(replace(every, runs=[run for run in every.runs if run.index in runs]))


def _pairing(entry: PointEntry, point: PointResult) -> tuple[Any, ...]:
    """Everything that decides a run's records and its bits, and the loss that is analysed."""
    study = entry.study
    design = {key: value for key, value in study["design"].items() if key != "runs"}
    loss = point.loss, bool(study["model"].get("losses"))  # an own `error` is not ours
    return study["seed"], entry.facts.data_hash, study["population"], design, loss


def _changes(baseline: PointResult, point: PointResult) -> dict[str, list[Any]]:
    pairs = {key: [baseline.settings.get(key), value] for key, value in point.settings.items()}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
