"""Which candidate did best in its pilot runs, and what a tuned point's results must say."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.results.learning import with_direction_checked
from fedcmi_flwr.results.notes import note
from fedcmi_flwr.results.objects import PointResult
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import select


def best_candidate(pilot: Ledger, points: Sequence[int]) -> int | None:
    """Return which of these points has the best unseen risk, or None if they all diverged."""
    risks = {}
    for candidate, point in enumerate(points):
        selection = with_direction_checked(select(pilot, point, None, None), pilot)
        if selection.runs:
            risk = risks_of(selection).risk[selection.role.name.lower()].value
            if risk is not None:
                risks[candidate] = selection.sign * risk
    return min(risks, key=risks.__getitem__, default=None)


def with_tuning(result: PointResult, entry: PointEntry) -> PointResult:
    """Add a point's tuned values, with the notes on them."""
    if dig(entry.study, "population.part") == "pilot":
        return result.with_note(note("pilot-runs"))
    if dig(entry.study, "population.part") != "measured":
        return result
    share = f"{100 * entry.study['population']['pilot']:g}%"
    set_aside = f"{share} of the {'clients' if entry.facts.pool else 'records'}"
    if entry.pilot_clients:
        set_aside = f"{entry.pilot_clients:,} clients"
    result = result.with_note(note("tuned", set_aside=set_aside))
    edges = [key for key, value in entry.tuned.items() if _is_at_edge(value, entry.grid[key])]
    if edges:
        values = " and ".join(f"{key} = {entry.tuned[key]:g}" for key in edges)
        result = result.with_note(note("tuned-at-edge", values=values))
    return replace(result, tuned=entry.tuned, at_edge=edges, pilot_clients=entry.pilot_clients)


def _is_at_edge(value: Any, tried: list[Any]) -> bool:
    """Tell whether a number is the least or the largest that was tried. Nothing lies below 0."""
    are_numbers = all(type(each) in (int, float) for each in tried)
    return are_numbers and value != 0 and value in (min(tried), max(tried))
