"""Numbers, comparisons and notes in plain words, for both the terminal and the page."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fedcmi_flwr.analysis.intervals import Estimate, longer_side
from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.results.objects import Analysis, AuditResult, Note, PointResult, spell
from fedcmi_flwr.results.selection import OUR_LOSSES, SHARED

GAP_NAMES = {
    "participation": "participation gap",
    "out_of_sample": "out-of-sample gap",
    "total": "total gap",
}
SCORED = {
    "shared": "the shared model",
    "personal": "the model with each client's personal tensors",
    "adapted": "the model as each client adapts it",
}
RIVALS = {"alone": "training alone", "pooled": "pooling all the records"}
MISSING = "-"


@dataclass(frozen=True)
class Digits:
    """One precision for numbers that are read together."""

    spec: str = ".3f"

    @classmethod
    def fitting(cls, estimates: Iterable[Estimate]) -> "Digits":
        largest = max((abs(estimate.value or 0) for estimate in estimates), default=0) or 1
        power = math.floor(math.log10(largest))
        return cls(f".{max(3 - power - (power < 0), 0)}f" if -5 < power < 6 else ".2e")

    @classmethod
    def of_risks(cls, points: Iterable[PointResult]) -> "Digits":
        return cls.fitting(risk for point in points for risk in point.risk.values())

    def number(self, value: float | None) -> str:
        return MISSING if value is None or math.isnan(value) else format(value, "z" + self.spec)

    def interval(self, estimate: Estimate) -> str:
        """The value and its interval's longer side, where a table has no room for both ends.

        >>> Digits().interval(Estimate(0.047, 0.005, 0.037, 0.057))
        '0.047 ± 0.010'
        """
        if (reach := longer_side(estimate)) is None:
            return self.number(estimate.value)
        return f"{self.number(estimate.value)} ± {self.number(reach)}"

    def span(self, estimate: Estimate) -> str:
        """The value and both ends of its interval, which need not be symmetric."""
        if estimate.low is None:
            return self.number(estimate.value)
        value, low, high = map(self.number, (estimate.value, estimate.low, estimate.high))
        return f"{value} ({low} to {high})"


def percent(share: float) -> str:
    return f"{100 * share:.8g}%"


def loss_name(points: Iterable[PointResult]) -> str:
    return " or ".join(dict.fromkeys(point._loss_name for point in points))


def scored(points: Sequence[PointResult]) -> str:
    """Which model was scored, or nothing in a study that has only the one."""
    kinds = dict.fromkeys(point.scored for point in points)
    if [*kinds] == ["shared"] and not points[0].loss.startswith(SHARED):
        return ""
    return " or ".join(SCORED[kind] for kind in kinds)


def plain_name(point: PointResult) -> str:
    """The loss, for a reader who is new to the subject."""
    return "error rate" if point._loss_name == OUR_LOSSES["error"] else point._loss_name


def listed(items: Sequence[str]) -> str:
    """
    >>> listed(["a", "b", "c"]), listed(["a, b", "c"]), listed(["a"])
    ('a, b and c', 'a, b; and c', 'a')
    """
    comma, last = ("; ", "; and ") if any("," in item for item in items) else (", ", " and ")
    return last.join(filter(None, [comma.join(items[:-1]), *items[-1:]]))


def beyond(point: PointResult) -> PointResult:
    """The point with the risks and gaps beyond its pool in place of its own."""
    if not (wider := point.beyond_pool):
        return point
    return replace(point, risk=wider._risk, gap=wider._gap, gap_difference=wider._gap_difference)


def beyond_blocks(analysis: Analysis) -> Analysis:
    """The analysis as it is put in words and figures. Blocks differ only in their folds, so in a
    design of blocks it is the risks and gaps beyond the pool that have intervals worth reading."""
    points = [beyond(point) if point._in_blocks else point for point in analysis.points]
    comparisons = [
        replace(found, risk=found.beyond_pool["risk"], gap=found.beyond_pool["gap"])
        if found.beyond_pool and analysis.points[found.point]._in_blocks
        else found
        for found in analysis.comparisons
    ]
    return replace(analysis, points=points, comparisons=comparisons)


def leaks(audit: AuditResult) -> str:
    records, clients = (
        f"{frame.flagged.sum():,} of {len(frame):,}" for frame in (audit.records, audit.clients)
    )
    return f"The losses give away {records} records, and {clients} clients."


def comparisons(analysis: Analysis) -> Iterator[str]:
    """One line for each paired comparison."""
    digits = Digits.of_risks(analysis.points)

    def change(name: str, estimate: Estimate) -> str:
        if estimate.value is None or not estimate.excludes_zero:
            return f"makes no clear change to {name}, at {digits.span(estimate)}"
        ends = sorted(abs(end or 0) for end in (estimate.low, estimate.high))
        size = Estimate(abs(estimate.value), estimate.se, *ends)
        return f"{'raises' if estimate.value > 0 else 'shrinks'} {name} by {digits.span(size)}"

    alike = Counter(spell(found.changes) for found in analysis.comparisons)
    for found in analysis.comparisons:
        old, new = ({key: pair[side] for key, pair in found.changes.items()} for side in (0, 1))
        same = {k: v for k, v in analysis.points[found.point].settings.items() if k not in new}
        if found.baseline == 0 and alike[spell(found.changes)] == 1:
            same = {}  # nothing tells it from another comparison
        point, baseline = analysis.points[found.point], analysis.points[found.baseline]
        describe = point._names.describe
        where = f" (at {describe(same)})" if any(v is not None for v in same.values()) else ""
        before, after = describe(old) + where, describe(new)
        if point._name and baseline._name:
            before, after = baseline._name, point._name
        risk = "risk" if point._best == "lowest" else point._loss_name
        role = "val" if found.risk["unseen"].value is None else "unseen"  # as in training alone
        changed = {f"the {GAP_NAMES[name]}": found.gap[name] for name in LEVELS}
        changed[f"the {role} {risk}"] = found.risk[role]
        if parts := [change(*pair) for pair in changed.items() if pair[1].value is not None]:
            effects = "; ".join(parts[:-1]) + "; and " * (len(parts) > 1) + parts[-1]
            against = "Beyond the pool, against" if point._in_blocks else "Against"
            yield f"{against} {before}, {after} {effects}."


def notes(analysis: Analysis) -> list[Note]:
    """Each note once, warnings first, naming its points unless it holds for all."""
    where = defaultdict(list)
    for point in analysis.points:
        for note in dict.fromkeys(point.notes):
            where[note].append(point.label)
    found = [
        note
        if len(labels) == len(analysis.points)
        else replace(note, text=f"At {_some(labels)}: {note.text}")
        for note, labels in where.items()
    ]
    return sorted(found, key=lambda note: not note.warning)


def _some(labels: list[str]) -> str:
    return "; ".join(labels[:3]) + f" and {len(labels) - 3} more" * (len(labels) > 3)
