"""Numbers and findings in plain words, for both the terminal and the page."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedcmi_flwr.analysis.intervals import Estimate, draws_needed
from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.results.objects import Analysis, AuditResult, Note, PointResult, spell
from fedcmi_flwr.results.selection import SHARED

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
        if estimate.value is None or estimate.low is None or estimate.high is None:
            return self.number(estimate.value)
        reach = max(estimate.high - estimate.value, estimate.value - estimate.low)
        return f"{self.number(estimate.value)} ± {self.number(reach)}"

    def span(self, estimate: Estimate) -> str:
        """The value and both ends of its interval, which need not be symmetric."""
        if estimate.low is None:
            return self.number(estimate.value)
        value, low, high = map(self.number, (estimate.value, estimate.low, estimate.high))
        return f"{value} ({low} to {high})"


def loss_name(points: Iterable[PointResult]) -> str:
    return " or ".join(dict.fromkeys(point._loss_name for point in points))


def scored(points: Sequence[PointResult]) -> str:
    """Which model was scored, or nothing in a study that has only the one."""
    kinds = dict.fromkeys(point.scored for point in points)
    if [*kinds] == ["shared"] and not points[0].loss.startswith(SHARED):
        return ""
    return " or ".join(SCORED[kind] for kind in kinds)


def beyond_blocks(analysis: Analysis) -> Analysis:
    """The analysis as it is put in words and figures. Blocks differ only in their folds, so in a
    design of blocks it is the risks and gaps beyond the pool that have intervals worth reading."""

    def shown(point: PointResult) -> PointResult:
        if not (point._in_blocks and (wider := point.beyond_pool)):
            return point
        return replace(
            point, risk=wider._risk, gap=wider._gap, gap_difference=wider._gap_difference
        )

    comparisons = [
        replace(found, risk=found.beyond_pool["risk"], gap=found.beyond_pool["gap"])
        if found.beyond_pool and analysis.points[found.point]._in_blocks
        else found
        for found in analysis.comparisons
    ]
    return replace(analysis, points=list(map(shown, analysis.points)), comparisons=comparisons)


def verdict(point: PointResult) -> str:
    """Which gap is larger at one point."""
    if not point.runs:
        return "There is no run to measure."
    if point._way == "alone":
        return "Each client trained alone, so there is only an out-of-sample gap."
    if larger := _larger(point):
        return f"The {GAP_NAMES[larger]} is larger."
    if point._in_blocks:
        return "These clients cannot tell which gap is larger."
    return f"{'These runs' if point.runs > 1 else 'One run'} cannot tell which gap is larger."


def headline(analysis: Analysis) -> str:
    """Which gap is larger, over all the points."""
    points = [point for point in analysis.points if point._way != "alone"] or analysis.points[:1]
    if len(points) == 1 or not any(point.runs for point in points):
        return verdict(points[0])
    these = "these clients" if all(point._in_blocks for point in points) else "these runs"
    tally = Counter(filter(None, map(_larger, points))).most_common()
    if not tally:
        return f"At no point can {these} tell which gap is larger."
    (first, count), *others = tally
    where = "all" if count == len(points) else f"{count} of"
    rest = "".join(f", and the {GAP_NAMES[name]} at {times}" for name, times in others)
    unclear = len(points) - sum(times for _, times in tally)
    doubt = f" At the other {unclear}, {these} cannot tell." * (unclear > 0)
    return f"The {GAP_NAMES[first]} is larger at {where} {len(points)} points{rest}.{doubt}"


def leaks(audit: AuditResult) -> str:
    records, clients = (
        f"{frame.flagged.sum():,} of {len(frame):,}" for frame in (audit.records, audit.clients)
    )
    return f"The losses give away {records} records, and {clients} clients."


def protection(point: PointResult, digits: Digits) -> list[str]:
    """What privacy promises at one point."""
    if not (limits := point.privacy):
        return []
    out, part = digits.number(limits.out_of_sample), digits.number(limits.participation)
    return [
        f"At epsilon {limits.epsilon:.3g}, privacy limits the out-of-sample gap to {out} and the "
        f"participation gap to {part}."
    ]


def _beside_shared(point: PointResult, digits: Digits) -> list[str]:
    """Which model one point's numbers are of, and the shared model's own."""
    if not (point.shared and point.runs):
        return []
    unseen, theirs = (digits.span(risk["unseen"]) for risk in (point.risk, point.shared["risk"]))
    return [
        f"These are the gaps of {SCORED[point.scored]}. On unseen clients its "
        f"{point._loss_name} is {unseen}, and the shared model's is {theirs}."
    ]


def _larger(point: PointResult) -> str | None:
    difference = point.gap_difference
    if difference.value is None or not difference.excludes_zero:
        return None
    return "participation" if difference.value > 0 else "out_of_sample"


def answer(point: PointResult, digits: Digits) -> list[str]:
    return [*_gaps(point, digits), *_beside_shared(point, digits)]


def new_client(point: PointResult, digits: Digits, noun: str = "client") -> Iterator[str]:
    """What to expect beyond a pool: of new clients on average, and of one."""
    wider, name = point.beyond_pool, point._loss_name
    if not wider or wider.new_client.low is None:
        return
    low, high = map(digits.number, (wider.new_client.low, wider.new_client.high))
    yield (
        f"Over new {noun}s like these {wider.clients:,}, the mean {name} is "
        f"{digits.span(wider.risk['unseen'])}. One new {noun} may measure anywhere from {low} to "
        f"{high}."
    )
    if point._trivial is not None and not np.isnan(point._trivial).all():
        mean = digits.number(float(np.nanmean(point._trivial)))
        yield f"A predictor that ignores its input has {mean}."
    elif point.trivial is not None:
        mean = digits.number(point.trivial)
        yield f"Over all records, a predictor that ignores its input has {mean}."


def _gaps(point: PointResult, digits: Digits) -> list[str]:
    """Whether each gap can be told from zero, and if not, the runs that it would take."""
    where = " beyond the pool" * point._in_blocks
    if all(point.gap[name].excludes_zero for name in LEVELS):
        part, out = (digits.span(point.gap[name]) for name in LEVELS)
        both = f"The participation gap{where} is {part}, and the out-of-sample gap {out}."
        return [f"{both} Both can be told from zero."]
    sentences = []
    for name in LEVELS:
        gap = point.gap[name]
        if gap.value is None:
            continue
        start = f"The {GAP_NAMES[name]}{where} is {digits.span(gap)}"
        if gap.se is None:
            sentences.append(f"{start}, with no interval.")
        elif gap.excludes_zero:
            sentences.append(f"{start}, which can be told from zero.")
        else:
            sentences.append(f"{start}, which cannot be told from zero. {_runs_needed(gap, point)}")
    return [sentence.rstrip() for sentence in sentences]


def _runs_needed(gap: Estimate, point: PointResult) -> str:
    if point._in_blocks:
        return "That would take more clients, not more runs."
    if gap.value and gap.value < 0:  # a true gap seldom is
        return ""
    draws = draws_needed(gap, point.draws)
    if draws is None:
        return "No practical number of runs would show a gap that small."
    runs = draws * point.runs / point.draws
    step = 10 ** max(math.floor(math.log10(runs)) - 1, 0)
    return (
        f"A true gap of that size would take about {math.ceil(runs / step) * step:,} runs to show."
    )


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
            listed = "; ".join(parts[:-1]) + "; and " * (len(parts) > 1) + parts[-1]
            against = "Beyond the pool, against" if point._in_blocks else "Against"
            yield f"{against} {before}, {after} {listed}."


def notes(analysis: Analysis) -> list[Note]:
    """Each note once, warnings first, naming its points unless it holds for all."""
    where = defaultdict(list)
    for point in analysis.points:
        for note in dict.fromkeys(point.notes):
            where[note].append(point.label)
    found = [
        note
        if len(labels) == len(analysis.points)
        else Note(f"At {_some(labels)}: {note.text}", note.warning)
        for note, labels in where.items()
    ]
    return sorted(found, key=lambda note: not note.warning)


def _some(labels: list[str]) -> str:
    return "; ".join(labels[:3]) + f" and {len(labels) - 3} more" * (len(labels) > 3)
