"""Paired differences between points that trained on the same draws."""

from collections.abc import Sequence
from typing import Any

from fedcmi_flwr.analysis.gaps import RISKS, gaps, risks
from fedcmi_flwr.ledger import PointEntry
from fedcmi_flwr.results.objects import Comparison, PointResult


def compare(entries: Sequence[PointEntry], points: Sequence[PointResult]) -> list[Comparison]:
    """Compare each point with the first of the earlier points that differ from it least."""
    draws = [_draws(entry) for entry in entries]
    comparisons = []
    for at, point in enumerate(points):
        earlier = [p for p in points[:at] if p.runs and draws[p.point] == draws[at]]
        if not earlier:
            continue
        baseline = min(earlier, key=lambda other: len(_changes(other, point)))
        shared = point._run_risks.index.intersection(baseline._run_risks.index)
        if not len(shared):
            continue
        mine, theirs = (p._run_risks.loc[shared, list(RISKS)].to_numpy() for p in (point, baseline))
        draw = point._run_risks.draw[shared]
        comparisons.append(
            Comparison(
                point=at,
                baseline=baseline.point,
                changes=_changes(baseline, point),
                runs=len(shared),
                risk=risks(mine - theirs, draw),
                gap=gaps(mine - theirs, draw),
            )
        )
    return comparisons


def _draws(entry: PointEntry) -> tuple[Any, ...]:
    """Everything that decides a run's records, its bits and its default loss."""
    study, facts = entry.study, entry.facts
    design = {key: value for key, value in study["design"].items() if key != "runs"}
    return study["seed"], facts.data_hash, study["population"], design, list(facts.losses)


def _changes(baseline: PointResult, point: PointResult) -> dict[str, list[Any]]:
    pairs = {key: [baseline.settings.get(key), value] for key, value in point.settings.items()}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
