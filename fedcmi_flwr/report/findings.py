"""What one point shows, in sentences. Each says no more than its runs support."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedcmi_flwr.analysis.intervals import Estimate, draws_needed, longer_side
from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.report.words import GAP_NAMES, SCORED, Digits, percent, plain_name
from fedcmi_flwr.results.caveats import FEW_DRAWS
from fedcmi_flwr.results.objects import PointResult
from fedcmi_flwr.results.stopping import roughly
from fedcmi_flwr.study.keys import DesignKeys

TAKES_A_MARGIN = ("fresh", "mirror", "split")
USUAL_CAP = DesignKeys.model_fields["max_runs"].default
# What a point's doubt adds to the headline, and what follows from it.
DOUBTS = {
    "memorized": ("The model fits only its training records.", "Nothing yet."),
    "not-learned": (
        "The model has not clearly learned anything.",
        "Nothing yet. A model that ignores its data has no gaps, so first train one that learns.",
    ),
    "undertrained": (
        "The model may be undertrained.",
        "Little yet. Gaps change as a model learns, so first train it further.",
    ),
}


@dataclass(frozen=True)
class Findings:
    point: PointResult
    digits: Digits
    is_beyond: bool  # whether the point's risks and gaps are those beyond its pool
    noun: str = "client"
    picked_from: int = 1  # the points of which it measured best

    @property
    def role(self) -> str:
        """The risk that matters most."""
        return "val" if self.point._way == "alone" else "unseen"

    @property
    def whom(self) -> str:
        """What that risk is of. A pool's own clients are never called new."""
        if self.role == "val":
            return f"{self.noun}s' held-out records"
        return f"{'left-out' if self.point._pool and not self.is_beyond else 'new'} {self.noun}s"

    @property
    def evidence(self) -> str:
        return f"These {self.noun}s" if self.is_beyond else "These runs"

    def claim(self) -> str:
        """The two numbers, as a clause."""
        point, name = self.point, plain_name(self.point)
        if point.risk[self.role].value is None:
            return f"the {name} could not be measured on {self.whom}"
        new, train = (self.digits.number(point.risk[own].value) for own in (self.role, "train"))
        about = "about " * self.is_beyond
        return f"the {name} is {about}{new} on {self.whom}, against {train} on the training data"

    def risk(self) -> Iterator[str]:
        point, digits, name = self.point, self.digits, plain_name(self.point)
        if not (self.is_beyond and self.role == "unseen"):
            weights = ", weighted by their size" * bool(point._pool and point.unweighted)
            weights *= not self.is_beyond
            yield f"On {self.whom}{weights}, the {name} is {digits.span(point.risk[self.role])}."
        elif point.beyond_pool and point.beyond_pool.new_client.low is None:
            yield f"Too few {self.noun}s were measured to say what a new one may show."
        yield from self._beyond()
        if self.role == "val":
            yield f"Each {self.noun} trained alone, so there is no model for a new one."
        if point.shared and self.role == "unseen":
            theirs = digits.span(point.shared["risk"]["unseen"])
            yield f"That is for {SCORED[point.scored]}, and the shared model's is {theirs}."
        if self._trivial is not None:
            start = "Over all records, a" if point._pool else "A"
            if self._trivial is not point.trivial:
                start = f"Averaged over these {self.noun}s, a"
            yield f"{start} predictor that ignores its input has {digits.number(self._trivial)}."
        if (found := point.certificate) and (surely := self._surely(found.confidence)):
            yield (
                f"{surely}, the first run's final model averages at most "
                f"{digits.number(found.limit)} on new {self.noun}s."
            )

    def _surely(self, confidence: float) -> str:
        """A certificate is for a point chosen beforehand, and any of them could have been best."""
        left = 1 - self.picked_from * (1 - confidence)
        if self.picked_from == 1:
            return f"With probability {percent(confidence)}"
        return f"With probability {percent(left)}, allowing for the pick of the best" * (left > 0.5)

    @property
    def _trivial(self) -> float | None:
        by_client = self.point._trivial
        if self.is_beyond and by_client is not None and not np.isnan(by_client).all():
            return float(np.nanmean(by_client))
        return self.point.trivial

    def _beyond(self) -> Iterator[str]:
        wider, digits = self.point.beyond_pool, self.digits
        if wider and wider.new_client.low is not None:
            low, high = map(digits.number, (wider.new_client.low, wider.new_client.high))
            yield (
                f"Over new {self.noun}s like these {wider.clients:,}, the mean "
                f"{plain_name(self.point)} is {digits.span(wider.risk['unseen'])}. About 19 in 20 "
                f"of them would measure from {low} to {high}."
            )

    def division(self) -> Iterator[str]:
        """The two gaps, and which is larger."""
        point = self.point
        steps = {
            "out_of_sample": f"From the training records to new records of the same {self.noun}s",
            "participation": f"From there to {self.noun}s that never took part",
        }
        for name, step in steps.items():
            if (gap := point.gap[name]).value is not None:
                doubt = ", which cannot be told from zero" * _is_unclear(gap)
                yield f"{step}, the {GAP_NAMES[name]} is {self.digits.span(gap)}{doubt}."
        if larger := self._larger():
            yield f"The {GAP_NAMES[larger]} is larger."
        elif _is_unclear(point.gap_difference) and any(map(self._is_real, LEVELS)):
            yield f"{self.evidence} cannot tell which is larger."

    def _larger(self) -> str | None:
        difference = self.point.gap_difference
        if (
            difference.value is None
            or not difference.excludes_zero
            or "few-draws" in self.point.codes
        ):
            return None
        return "participation" if difference.value > 0 else "out_of_sample"

    def _is_real(self, name: str) -> bool:
        return (self.point.gap[name].low or 0) > 0

    def tail(self) -> Iterator[str]:
        """The worst tenth, with the part of it that is luck."""
        point, digits = self.point, self.digits
        if (worst := point.worst_tenth) and worst.loss.value is not None:
            sign, side = (-1, "less") if point._best == "highest" else (1, "more")
            kind = "left-out " if point._pool else "new "  # even where the risks are beyond it
            whose = f"{kind * (self.role == 'unseen')}{self.noun}s"
            if point._pool and point.unweighted:  # each has one mean, over all the runs
                whose = f"these {worst.clients:,} {self.noun}s"
                whose += ", when left out," * (self.role == "unseen")
            yield f"The worst tenth of {whose} measured {digits.span(worst.loss)} or {side}."
            alike = f"would show {digits.number(worst.by_chance)}, by the luck of their records"
            least = worst.loss.value if worst.loss.low is None else worst.loss.low
            if worst.by_chance is None:
                yield "Some of that is the luck of their records."
            elif sign * (least - worst.by_chance) > 0:
                yield f"Even {self.noun}s that were all alike {alike}."
            else:
                yield f"That need not mean that they differ: {self.noun}s all alike {alike}."
        if (found := point.tail_certificate) and (surely := self._surely(found.confidence)):
            yield (
                f"{surely}, nine new {self.noun}s in ten would measure at most "
                f"{digits.number(found.limit)} on the first run's final model."
            )

    def consequences(self) -> Iterator[str]:
        """What follows, or else what it would take to know."""
        point = self.point
        if doubts := point.codes & DOUBTS.keys():
            yield DOUBTS[doubts.pop()][1]
        elif point.design == "audit":
            yield 'An audit\'s gaps are of its one draw. design.kind = "fresh" averages over many.'
        elif point._best == "zero":
            yield "Nothing from this metric, whose gaps cancel. Judge the model by another."
        elif not self.is_beyond and point.draws < FEW_DRAWS:
            key = "design.draws" if point.design == "paper" else "design.runs"
            more = f"Raise {key}" if point.design else "Add runs on new draws"
            yield f"Nothing yet: the intervals need {FEW_DRAWS} independent draws. {more}."
        else:
            advice = list(self._advice())
            yield from advice
            if advice and point._pool and not self.is_beyond:
                yield f"That is for this pool of {len(point._pool):,}."
            if advice and point.by_round and point.round != max(point.by_round):
                yield f"That is for round {point.round}, and the training went on."
            yield from self._sharper()

    def _advice(self) -> Iterator[str]:
        point, noun = self.point, self.noun
        part, larger = point.gap["participation"], self._larger()
        risk, trivial = point.risk[self.role], self._trivial
        worst = risk.low if point._best == "highest" else risk.high
        if worst is not None and trivial is not None and point._risks.sign * (worst - trivial) >= 0:
            yield f"On {self.whom} the model is not clearly better than ignoring the input."
        if self._is_real("participation"):
            yield (
                f"A test on the {noun}s that trained the model is too kind to it, even on new "
                f"records, so test it on other {noun}s."
            )
        elif _is_unclear(part):
            yield (
                f"{noun.capitalize()}s that take no part are not clearly worse off, though they "
                f"may be by up to {self.digits.number(part.high)}."
            )
        elif part.excludes_zero:
            yield f"{noun.capitalize()}s that took no part did better than those that did."
        if larger == "participation" and self._is_real(larger):
            yield (
                f"Try more {noun}s before more records from each."
                if point.scored == "shared"
                else f"The participation gap is what taking part is worth to a {noun}."
            )
        elif larger == "out_of_sample" and self._is_real(larger):
            yield f"Try more records from each {noun} before more {noun}s."
        elif all(map(self._is_real, LEVELS)):
            yield f"Both gaps are real, so try more {noun}s and more records from each."
        elif self._is_real("out_of_sample"):
            yield "More records should narrow the out-of-sample gap."

    def _sharper(self) -> Iterator[str]:
        point = self.point
        gaps = {name: point.gap[name] for name in LEVELS if point.gap[name].value is not None}
        chief = gaps.get("participation", point.gap["out_of_sample"])
        unsure = _is_unclear(chief) or _is_unclear(point.gap_difference)
        if self.is_beyond:
            if unsure or any(gap.low is None for gap in gaps.values()):
                yield f"A sharper answer would take more {self.noun}s, not more runs."
            return
        reach = max((longer_side(gap) or 0 for gap in gaps.values()), default=0)
        is_missed = point.stopping and not point.stopping.is_met  # which has its own warning
        if is_missed or not (unsure and 1e-100 < reach < 1e100):
            return
        for name, gap in gaps.items():
            is_positive = _is_unclear(gap) and (gap.value or 0) > 0  # a true gap nearly always is
            if is_positive and (draws := draws_needed(gap, point.draws)):
                runs = f"{roughly(draws * point.runs / point.draws):,}"
                yield f"A true {GAP_NAMES[name]} of that size would take about {runs} runs to show."
        if point.design not in TAKES_A_MARGIN or not point._is_default:
            yield "Four times the runs would halve the intervals."
            return
        step = 10 ** math.floor(math.log10(reach / 2))
        margin = max(math.floor(reach / 2 / step), 1) * step
        needed = point.runs * (reach / margin) ** 2
        cap = point.stopping.max_runs if point.stopping else USUAL_CAP
        yield (
            f"For a sharper answer, design.margin = {margin:g} adds runs until each gap is known "
            f"that closely: about {roughly(needed):,} in all"
            f"{', if you raise design.max_runs' * (needed > cap)}."
        )


def _is_unclear(estimate: Estimate) -> bool:
    return estimate.low is not None and not estimate.excludes_zero
