"""Paired differences between points that trained on the same draws."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.results import beyond
from fedcmi_flwr.results.objects import Comparison, PointResult, spell
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import Selection, select


def compare(ledger: Ledger, points: Sequence[PointResult]) -> Iterator[Comparison]:
    """Compare each point with the first of the earlier points that differ from it least."""
    alike = list(map(pairing, ledger.manifest.points, points))
    for at, point in enumerate(points):
        earlier = [p for p in points[:at] if p.runs and alike[p.point] == alike[at]]
        if not earlier:
            continue
        baseline = min(earlier, key=lambda other: len(changes(other, point)))
        if runs := set(point._run_risks.index) & set(baseline._run_risks.index):
            (new, own), (old, theirs) = (_in(runs, each, ledger) for each in (point, baseline))
            wider = None if own is None or theirs is None else beyond.change(own - theirs, new.sign)
            change, keys = new - old, changes(baseline, point)
            yield Comparison(at, baseline.point, keys, len(runs), change.risk, change.gap, wider)


def _in(runs: set[int], point: PointResult, ledger: Ledger) -> tuple[Risks, Floats | None]:
    """A point's risks in some of its runs, and those of each client of its pool."""
    if len(runs) == point.runs:
        return point._risks, point._by_client
    some = selection_of(point, ledger, runs)
    means = ClientMeans.of(some)
    return risks_of(some, means), means.of_pool(len(point._pool)) if point._pool else None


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
