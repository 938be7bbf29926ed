"""`design.margin`: how many runs a ledger's points need, and why they stopped where they did."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.intervals import longer_side
from fedcmi_flwr.analysis.stopping import FIRST_LOOK, next_count
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection, select


@dataclass(frozen=True)
class Stopping:
    """How a point stands against its margin, for its default loss at the last round."""

    margin: float
    max_runs: int
    runs: int  # those that were trained, or so far asked for
    reason: str  # "margin", "max_runs" or "diverged"; "unfinished" if it has not stopped
    reach: float | None  # the longest side of either gap's interval, at the latest look

    @property
    def is_met(self) -> bool:
        return self.reason == "margin"

    @property
    def text(self) -> str:
        margin, after = f"design.margin = {self.margin:g}", f"Stopped after {self.runs:,} runs"
        if self.reason == "margin":
            return f"{after}: the gaps are known to within {margin}."
        if self.reason == "diverged":
            return f"{after}, short of {margin}: training diverged."
        if self.reason == "unfinished":
            return f"It has not yet reached {margin}. Repeat the `fedcmi run` command to go on."
        capped = f"{after}, at design.max_runs = {self.max_runs}"
        if self.reach is None or self.reach <= self.margin:
            return f"{capped}, with too few draws to judge {margin}. Raise it."
        return (
            f"{capped}, short of {margin}: a gap's interval reaches {self.reach:.3g} from its "
            f"value, and that margin takes about {self.runs_needed:,} runs. Raise design.max_runs "
            "or the margin, and repeat the command."
        )

    @property
    def runs_needed(self) -> int:
        """An interval narrows with the root of the runs."""
        return roughly(self.runs * min((self.reach or 0) / self.margin, 1e6) ** 2 + 1)


def roughly(runs: float) -> int:
    """A count rounded up to two digits.

    >>> roughly(1234.5), roughly(31)
    (1300, 31)
    """
    step: int = 10 ** max(int(math.log10(runs)) - 1, 0)
    return math.ceil(runs / step) * step


def stopping_of(entry: PointEntry) -> Stopping | None:
    """None without a margin."""
    if not (margin := dig(entry.study, "design.margin")):
        return None
    most = entry.study["design"]["max_runs"]
    return Stopping(margin, most, entry.runs, entry.stopped or "unfinished", entry.reach)


def reach_of(risks: Risks, *, alone: bool = False) -> float | None:
    """The longest side of either gap's interval, or None if one is lacking."""
    gaps, names = risks.gap, ["out_of_sample"] if alone else ["out_of_sample", "participation"]
    sides = [longer_side(gaps[name]) for name in names]
    known = [side for side in sides if side is not None and math.isfinite(side)]
    return max(known) if len(known) == len(sides) else None


def _look(
    selections: Sequence[Selection], draws: int
) -> tuple[int, list[float | None], list[bool]]:
    """For points that share their draws: the next count, and each one's reach and if it is met."""
    design, size = selections[0].study["design"], _runs_a_draw(selections[0])

    @cache
    def reach(point: int, count: int) -> float | None:
        selection = selections[point]
        runs = [run for run in selection.runs if run.draw < count]
        return reach_of(risks_of(replace(selection, runs=runs)), alone=selection.facts.alone)

    def is_met(point: int, count: int) -> bool:
        side = reach(point, count)
        return count >= FIRST_LOOK and side is not None and side <= design["margin"]

    points, least, most = range(len(selections)), design["runs"] // size, design["max_runs"] // size
    wanted = next_count(draws, least, most, lambda count: all(is_met(p, count) for p in points))
    return wanted, [reach(p, draws) for p in points], [is_met(p, draws) for p in points]


def looks_due(ledger: Ledger, waiting: set[int]) -> Iterator[dict[int, PointEntry]]:
    """New entries, by point, for each set of paired points of which none is `waiting` for a run.

    They advance together, so that every comparison between them has all their runs.
    """
    entries, paired = ledger.manifest.points, defaultdict(list)
    for point, entry in enumerate(entries):
        if dig(entry.study, "design.margin") and not entry.stopped:
            keys = [entry.study[name] for name in ("seed", "population", "design")]
            paired[entry.facts.data_hash, json.dumps(keys, sort_keys=True)].append(point)
    for points in paired.values():
        if not waiting.intersection(points):
            yield _after_look(ledger, points)


def _after_look(ledger: Ledger, points: list[int]) -> dict[int, PointEntry]:
    entries = {point: ledger.manifest.points[point] for point in points}
    sound = {point: select(ledger, point, None, None) for point in points}
    size = _runs_a_draw(sound[points[0]])
    for point, entry in entries.items():
        if not sound[point].runs:  # it has no gaps, and would take the others to the cap
            entries[point] = replace(entry, stopped="diverged", reach=None)
            del sound[point]
    counts = {entries[point].runs for point in sound}
    if len(counts) != 1:  # none is left, or earlier keys left them unequal
        return entries | {point: replace(entries[point], runs=max(counts)) for point in sound}
    draws = counts.pop() // size
    wanted, reaches, met = _look(list(sound.values()), draws)
    for point, reach, is_met in zip(sound, reaches, met, strict=True):
        stopped = "" if wanted > draws else "margin" if is_met else "max_runs"
        entries[point] = replace(entries[point], runs=wanted * size, stopped=stopped, reach=reach)
    return entries


def _runs_a_draw(selection: Selection) -> int:
    return 1 + selection.facts.design.paired
