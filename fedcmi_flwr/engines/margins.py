"""`design.margin` as a study trains: the runs that a ledger asks for, from one look to the next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedcmi_flwr.analysis.stopping import first_count
from fedcmi_flwr.ledger import DesignFacts, Ledger, LedgerWriter, PointEntry
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener


def first_runs(study: Study, design: DesignFacts) -> int:
    size = 1 + design.paired
    return size * first_count(study.design.runs // size, study.design.most_runs // size)


def is_open(entry: PointEntry) -> bool:
    """Whether a point has a margin, and has not stopped."""
    return bool(entry.study["design"].get("margin")) and not entry.stopped


def carried_over(ledger: Ledger, wanted: Sequence[PointEntry]) -> Iterator[PointEntry]:
    """The entries, with the runs that the ledger has asked for.

    Its looks stand while the keys behind them do. Otherwise the next is at all that it holds.
    """
    stored = ledger.manifest.points
    stands = list(map(_rule, stored)) == list(map(_rule, wanted))
    for point, (old, new) in enumerate(zip(stored, wanted, strict=True)):
        if not (old.study["design"].get("margin") or is_open(new)):
            yield replace(new, runs=max(old.runs, new.runs))
            continue
        size = 1 + new.facts.design.paired
        held = size * (max(ledger.finished(point), default=-1) // size + 1)
        if stands and held <= old.runs:
            yield replace(new, runs=old.runs, stopped=old.stopped, reach=old.reach)
        else:
            yield replace(new, runs=max(new.runs, held) if is_open(new) else new.runs)


def _rule(entry: PointEntry) -> tuple[Any, ...]:
    return entry.study["design"], entry.study["train"]["diverged_above"]


def look(ledger: LedgerWriter, waiting: set[int], listener: Listener) -> bool:
    """Take the looks that are due, with these points still `waiting`, and tell if there was any."""
    before = ledger.manifest.points
    if not any(is_open(entry) for point, entry in enumerate(before) if point not in waiting):
        return False
    from fedcmi_flwr.results.stopping import looks_due  # scipy is slow to import

    if not (looks := list(looks_due(ledger, waiting))):
        return False
    ledger.update({point: entry for each in looks for point, entry in each.items()})
    for text in filter(None, (_news(before, each) for each in looks)):
        listener(Event("note", text))
    return True


def _news(before: Sequence[PointEntry], after: Mapping[int, PointEntry]) -> str:
    """Of points that go on. The results say why the others stopped."""

    going = [point for point, entry in after.items() if not entry.stopped]
    if not going:
        return ""
    point = max(going, key=lambda own: after[own].reach or 0)
    entry = after[point]
    where = f" at {Names().describe(entry.settings)}" if entry.settings else ""
    found = "have no interval" if entry.reach is None else f"are known to {entry.reach:.3g}"
    margin = entry.study["design"]["margin"]
    step = "Going on to" if entry.reach is None or entry.reach > margin else "Checking that with"
    return (
        f"After {before[point].runs:,} runs{where}, the gaps {found} (design.margin = "
        f"{margin:g}). {step} {entry.runs:,} runs."
    )
