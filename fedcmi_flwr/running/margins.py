"""`design.margin`: the runs that a ledger asks for, from one interim analysis to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedcmi_flwr.analysis.stopping import first_count
from fedcmi_flwr.ledger import DesignFacts, Ledger, LedgerWriter, PointEntry
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener


def first_runs(study: Study, design: DesignFacts) -> int:
    """Return how many runs come before the first interim analysis."""
    size = 2 if design.paired else 1
    return size * first_count(study.design.runs // size, study.design.most_runs // size)


def is_open(entry: PointEntry) -> bool:
    """Tell whether a point has a margin, and has not stopped."""
    return bool(entry.study["design"].get("margin")) and not entry.stopped


def carry_over(ledger: Ledger, wanted: Sequence[PointEntry]) -> Iterator[PointEntry]:
    """Give the wanted entries the runs that the ledger has asked for.

    Its analyses stand while the keys behind them do. Otherwise the next is of all that it holds.
    """
    stored = ledger.manifest.points
    stands = list(map(_rule, stored)) == list(map(_rule, wanted))
    for point, (old, new) in enumerate(zip(stored, wanted, strict=True)):
        size = 2 if new.facts.design.paired else 1
        held = size * (max(ledger.finished(point), default=-1) // size + 1)
        if not (old.study["design"].get("margin") or is_open(new)):
            yield replace(new, runs=max(old.runs, new.runs))
        elif stands and held <= old.runs:
            yield replace(
                new, runs=old.runs, stopped=old.stopped, reach=old.reach, margin_of=old.margin_of
            )
        else:
            yield replace(new, runs=max(new.runs, held) if is_open(new) else new.runs)


def _rule(entry: PointEntry) -> tuple[Any, ...]:
    return entry.study["design"], entry.study["train"]["diverged_above"], entry.study.get("compare")


def analyze_interim(ledger: LedgerWriter, waiting: set[int], listener: Listener) -> bool:
    """Stop or extend the points that are not `waiting` for runs, and tell if there was any."""
    before = ledger.manifest.points
    if not any(is_open(entry) for point, entry in enumerate(before) if point not in waiting):
        return False
    from fedcmi_flwr.results.stopping import interims_due  # scipy is slow to import

    groups = list(interims_due(ledger, waiting))
    for group in groups:
        ledger.update(group)
        if going_on := [point for point, entry in group.items() if not entry.stopped]:
            _, widest = max((group[point].reach or 0, point) for point in going_on)
            listener(Event("note", _format_step(before[widest].runs, group[widest])))
    return bool(groups)


def _format_step(runs: int, entry: PointEntry) -> str:
    where = f" at {Names().describe(entry.settings)}" if entry.settings else ""
    known = "have no interval" if entry.reach is None else f"are known to {entry.reach:.3g}"
    margin = entry.study["design"]["margin"]
    step = "Going on to" if entry.reach is None or entry.reach > margin else "Checking that with"
    return (
        f"After {runs:,} runs{where}, the {entry.margin_of} {known} (design.margin = {margin:g}). "
        f"{step} {entry.runs:,} runs."
    )
