"""What a sweep shows, in sentences: which setting does best, and the trend along each number."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.report.findings import DOUBTS, Findings
from fedcmi_flwr.report.words import GAP_NAMES, RIVALS, Digits, listed, plain_name
from fedcmi_flwr.results.caveats import FEW_DRAWS
from fedcmi_flwr.results.differences import difference
from fedcmi_flwr.results.objects import Analysis, PointResult, spell

Points = Sequence[PointResult]
MOST_NAMED, MOST_TRENDS = 4, 3
QUESTIONS = {
    "population.clients": "Do more clients help?",
    "population.samples": "Do more records for each help?",
}


@dataclass(frozen=True)
class Sweep:
    analysis: Analysis
    digits: Digits

    @cached_property
    def points(self) -> list[PointResult]:
        """Those that compete: of one loss, and without the twins that do not federate."""
        every = [point for point in self.analysis.points if point.runs]
        way = min((point._way for point in every), key=["federated", "pooled", "alone"].index)
        alike = [point for point in every if point._way == way]
        alike = [point for point in alike if point._loss_name == alike[0]._loss_name]
        return [point for point in alike if self._risk(point) is not None] or alike[:1]

    @cached_property
    def best(self) -> Findings:
        return replace(self._findings(self._best_of(self.points)), picked_from=len(self.points))

    def _findings(self, point: PointResult) -> Findings:
        return Findings(point, self.digits, is_beyond=point._in_blocks)

    def _risk(self, point: PointResult) -> float | None:
        return point.risk[self._findings(point).role].value

    def _best_of(self, points: Iterable[PointResult]) -> PointResult:
        return min(points, key=self._badness)

    def _badness(self, point: PointResult) -> float:
        risk = self._risk(point) or 0
        return abs(risk) if point._best == "zero" else point._risks.sign * risk

    def _worse(self, new: PointResult, old: PointResult, claims: int = 1) -> int:
        """1 if `new` is clearly worse, -1 if it is clearly better, and else 0."""
        found = difference(self.analysis, new, old)
        return new._risks.sign * found.direction(self.best.role, claims)

    @cached_property
    def _lines(self) -> dict[str, list[list[PointResult]]]:
        """For each key that is a number, the sets of points that differ in it alone, in order."""
        keys = list(dict.fromkeys(key for point in self.points for key in point.settings))
        lines = {}
        for key in keys:
            given = [point for point in self.points if point.settings.get(key) is not None]
            if key != "seed" and all(type(p.settings[key]) in (int, float) for p in given):
                given.sort(key=lambda point: point.settings[key])
                lines[key] = self._groups(given, [other for other in keys if other != key])
        return {key: own for key, own in lines.items() if own}

    def _groups(self, points: Points, same: Iterable[str]) -> list[list[PointResult]]:
        """The sets of points that agree on some keys. The one with the best point comes first."""
        groups = defaultdict(list)
        for point in points:
            groups[tuple(spell(point.settings.get(key)) for key in same)].append(point)
        several = [own for own in groups.values() if len(own) > 1]
        return sorted(several, key=lambda own: self._badness(self._best_of(own)))

    def ranking(self) -> Iterator[str]:
        """Which does best of the settings that have no order, such as methods."""
        groups = self._groups(self.points, self._lines)
        if not groups or self.best.point._best == "zero":
            return
        rivals, *elsewhere = groups
        first, *others = sorted(rivals, key=self._badness)
        # The best was picked by looking, so any pair could have been the one to report.
        pairs = len(rivals) * (len(rivals) - 1) // 2
        beaten = {point.point for point in others if self._worse(point, first, pairs) > 0}

        def named(points: Points) -> str:
            names = [self._with_risk(point, rivals) for point in points[:MOST_NAMED]]
            return listed(names + [f"{len(points) - MOST_NAMED} more"] * (len(points) > MOST_NAMED))

        where = self._where(first, self._lines)
        if first.round and all(point.round == first.round for point in rivals):
            where = f" after round {first.round:,}{where}"
        yield f"On {self.best.whom}{where}, the best measured is {named([first])}."
        if worse := [point for point in others if point.point in beaten]:
            allowing = "Allowing for the number of comparisons, it" if pairs > 1 else "It"
            yield f"{allowing} is clearly better than {named(worse)}."
        if close := [point for point in others if point.point not in beaten]:
            yield f"{self.best.evidence} cannot tell it from {named(close)}."
        if elsewhere:
            own = self._without(first, self._lines)
            same = sum(self._without(self._best_of(g), self._lines) == own for g in elsewhere)
            keys = listed([first._names.key(key) for key in self._lines])
            yield f"For other values of {keys}, it measures best {_often(same, len(elsewhere))}."
        yield from _thin(rivals)

    def _with_risk(self, point: PointResult, rivals: Points) -> str:
        """Its name, or else what tells it from the first of its rivals."""
        others = rivals[1:] if point is rivals[0] else rivals[:1]
        own = {
            key: value
            for key, value in point.settings.items()
            if any(spell(other.settings.get(key)) != spell(value) for other in others)
        }
        name = point._name if point._name and not self._lines else point._names.describe(own)
        return f"{name} at {self.digits.number(self._risk(point))}"

    @staticmethod
    def _without(point: PointResult, keys: Iterable[str]) -> dict[str, Any]:
        return {key: value for key, value in point.settings.items() if key not in keys}

    def _where(self, point: PointResult, keys: Iterable[str]) -> str:
        """The point's values for those of the keys that vary."""
        own = {
            key: point.settings[key]
            for key in keys
            if point.settings.get(key) is not None
            and len({spell(other.settings.get(key)) for other in self.points}) > 1
        }
        return f", at {point._names.describe(own)}" * bool(own)

    def trends(self) -> Iterator[tuple[str, Iterator[str]]]:
        """A question for each key that is a number, with its answer."""
        for key in list(self._lines)[:MOST_TRENDS]:
            question = QUESTIONS.get(key) or f"What does {self.best.point._names.key(key)} change?"
            yield question, self._trend(key)

    def _trend(self, key: str) -> Iterator[str]:
        line, *elsewhere = self._lines[key]
        first, last, role = line[0], line[-1], self.best.role
        change, names = difference(self.analysis, last, first), first._names

        def moves(name: str) -> str:
            old, new = (self.digits.number((p.risk | p.gap)[name].value) for p in (first, last))
            if direction := change.direction(name):
                return f"{'rises' if direction > 0 else 'falls'} from {old} to {new}"
            return f"shows no clear change ({old}, then {new})"

        span = " to ".join(names.value(key, point.settings[key]) for point in (first, last))
        if first.privacy and last.privacy and first.privacy.epsilon != last.privacy.epsilon:
            span += f" (epsilon {first.privacy.epsilon:.3g} to {last.privacy.epsilon:.3g})"
        where = self._where(first, self._without(first, [key]))
        thin = list(_thin([first, last]))
        if key in QUESTIONS and first._best != "zero" and not thin:
            verdicts = {-1: "Yes.", 1: "No.", 0: f"{self.best.evidence} cannot tell."}
            yield verdicts[self._worse(last, first)]
        yield (
            f"From {names.key(key)} = {span}{where}, the {plain_name(first)} on {self.best.whom} "
            f"{moves(role)}."
        )
        yield from self._turns(key, line)
        gaps = [name for name in LEVELS if change.of[name].value is not None]
        if clauses := [f"{GAP_NAMES[name]} {moves(name)}" for name in gaps]:
            yield f"The {', and the '.join(clauses)}."
        if elsewhere:
            found = [difference(self.analysis, o[-1], o[0]).direction(role) for o in elsewhere]
            verbs = {-1: "falls", 1: "rises", 0: "shows no clear change"}
            tally = [
                f"{verb} {_often(found.count(way), len(found))}"
                for way, verb in verbs.items()
                if way in found
            ]
            yield f"At other settings, the {plain_name(first)} {listed(tally)}."
        yield from thin
        if (first.codes | last.codes) & DOUBTS.keys():
            yield "A warning doubts the training at one end or both, so read little into the gaps."

    def _turns(self, key: str, line: Points) -> Iterator[str]:
        """Where the ends do not tell the story, as with a learning rate."""
        inner, ends = line[1:-1], (line[0], line[-1])
        if not inner or ends[0]._best == "zero":
            return
        for pick, way, word in ((min, -1, "better"), (max, 1, "worse")):
            point = pick(inner, key=self._badness)
            if all(self._worse(point, end, len(inner)) == way for end in ends):
                value = point._names.value(key, point.settings[key])
                risk = self.digits.number(self._risk(point))
                yield f"In between it is clearly {word} than at either end: {risk} at {value}."

    def twins(self) -> Iterator[str]:
        """The best point against the same study trained alone, or on all the records pooled."""
        point, keys = self.best.point, ("train.alone", "train.centralized")
        if point._way != "federated" or point._best == "zero":
            return
        for twin in self.analysis.points:
            is_twin = twin.runs and self._without(twin, keys) == self._without(point, keys)
            if twin._way == "federated" or not is_twin:
                continue
            other = self._findings(twin)
            worse = point._risks.sign * difference(self.analysis, point, twin).direction(other.role)
            ours, theirs = (self.digits.number(p.risk[other.role].value) for p in (point, twin))
            verdict = {-1: "clearly better than", 1: "clearly worse than"}.get(worse)
            yield (
                f"On {other.whom}, federating is {verdict or 'not clearly different from'} "
                f"{RIVALS[twin._way]}: {ours} against {theirs}."
            )

    def choice(self) -> Iterator[str]:
        """Which point the rest of the answer is about."""
        best = self.best.point
        if best.settings:
            sizes = ""
            if best.samples and QUESTIONS.keys() & best.settings:
                sizes = f": {best.clients:,} clients train on {best.samples:,} records each"
            yield f"{'It' if len(self.points) > 1 else 'The setting'} is {best.label}{sizes}."
        others = sorted((p for p in self.points if p is not best), key=self._badness)
        if others and self._worse(others[0], best) <= 0:
            yield "Its lead is not clear, so luck may flatter it a little."


def _thin(points: Points) -> Iterator[str]:
    """Why a difference between the points is no verdict, if it is none."""
    if any(point.design == "audit" for point in points):
        yield "An audit has one draw of clients, and another draw may show otherwise."
    elif any(point.draws < FEW_DRAWS and not point._in_blocks for point in points):
        yield f"That is unreliable: a comparison needs {FEW_DRAWS} independent draws."


def _often(count: int, cases: int) -> str:
    return f"in {count} of {cases} case" + "s" * (cases > 1)
