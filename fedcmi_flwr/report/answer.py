"""What the terminal, the page and a notebook open with: the findings, as questions and answers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fedcmi_flwr.report.formatting import (
    GAP_NAMES,
    MISSING,
    SCORED,
    Digits,
    describe_leaks,
    listed,
    percent,
)
from fedcmi_flwr.results.findings import Change, Findings, Rival, SiteFindings, Trend
from fedcmi_flwr.results.objects import Analysis

Sentences = Iterator[str]
MOST_TRENDS, MANY_SITES = 3, 20
QUESTIONS = {
    "population.clients": "Do more clients help?",
    "population.samples": "Do more records for each help?",
}
TRAININGS = {"federated": "", "alone": "trained alone, ", "pooled": "with all the records pooled, "}
BASELINES = {"alone": "training alone", "pooled": "pooling all the records"}
# By the code of a note on the learning: what it adds to the headline, and what follows from it.
LEARNING = {
    "not-learned": (
        "The model has not clearly learned anything.",
        "Nothing yet. A model that ignores its data has no gaps, so first train one that learns.",
    ),
    "memorized": (
        "The model fits only its training records.",
        "Nothing yet. First train a model that beats ignoring the input on held-out records.",
    ),
    "undertrained": (
        "The model may be undertrained.",
        "Little yet. Gaps change as a model learns, so first train it further.",
    ),
}


@dataclass(frozen=True)
class Answer:
    headline: str
    parts: list[tuple[str, str]]  # each question, with its answer
    legend: str  # what a new reader needs for the rest


def answer(analysis: Analysis) -> Answer:
    """Put an analysis's findings into words. A question that has no answer is left out."""
    if not analysis.findings:
        return Answer("There are no results.", [], "")
    writer = Writer(analysis, analysis.findings)
    parts = [(question, " ".join(sentences)) for question, sentences in writer.questions()]
    parts = [(question, text) for question, text in parts if text]
    return Answer(writer.headline(), parts, " ".join(writer.legend()))


class Writer:
    """The sentences. They state the findings, and decide nothing."""

    def __init__(self, analysis: Analysis, findings: Findings) -> None:
        self.analysis, self.findings, self.best = analysis, findings, findings.headline
        self.point, self.reported = analysis.points[self.best.points[0]], self.best.reported
        digits = Digits.of_risks(analysis.points)
        self.number, self.interval = digits.number, digits.interval
        self.loss = "error rate" if self.point.loss_name == "0-1 error" else self.point.loss_name
        self.noun = "site" if findings.sites or self.reported.is_of_blocks else "client"
        self.evidence = "These sites" if self.reported.is_of_blocks else "These runs"

    def whom(self, role: str = "") -> str:
        """Say what a risk is of. A pool's own clients are never called new."""
        if (role or self.best.role) == "val":
            return f"{self.noun}s' held-out records"
        is_new = self.reported.scope in ("new_clients", "beyond_pool")
        return f"new {self.noun}s" if is_new else f"left-out {self.noun}s"

    def headline(self) -> str:
        if self.point.audit and len(self.analysis.points) == 1:
            return describe_leaks(self.point.audit)
        risk, train = (self.number(self.reported[name].value) for name in (self.best.role, "train"))
        against = "" if train == MISSING else f", against {train} on the training data"
        text = f"the {self.loss} is {risk} on {self.whom()}{against}."
        if self.reported[self.best.role].value is None:
            text = f"the {self.loss} could not be measured on {self.whom()}."
        text = TRAININGS[self.point.training] + text
        if self.point.too_small:
            every = (self.point.pool_size or 0) + self.point.too_small
            text += f" That is for the {self.point.pool_size:,} largest of {every:,} {self.noun}s"
            text += " not set aside for tuning." if self.point.pilot_clients else "."
        if len(self.best.points) > 1:
            text = f"averaged over {len(self.best.points)} seeds, {text}"
        if self.best.picked_from > 1:
            text = f"at the best of {self.best.picked_from} settings, {text}"
        for code in self.point.codes & LEARNING.keys():
            text += f" {LEARNING[code][0]}"
        return text[0].upper() + text[1:]

    def questions(self) -> Iterator[tuple[str, Iterable[str]]]:
        sites, is_sweep = self.findings.sites, self.best.picked_from > 1
        yield "Who leaks?", self.leaks()
        yield "How do they differ from the baseline?", self.differences()
        yield "Which is best?", self.ranking()
        if sites:
            yield "How will it do at a new site?", self.risk()
        else:
            question = "How does the best setting do?" if is_sweep else "How well does it do?"
            yield question, self.setting()
        yield "Where does the difference come from?", self.gaps()
        if sites:
            yield "Is federating worth it?", self.federating(sites)
            yield "Which sites are worst?", [*self.worst_sites(sites), *self.tail()]
        else:
            yield "How bad does it get?", self.tail()
            yield "Is federating worth it?", self.baselines()
        for trend in self.findings.trends[:MOST_TRENDS]:
            question = f"What does {self.analysis.names.key(trend.key)} change?"
            yield QUESTIONS.get(trend.key, question), self.trend(trend)
        yield "What does privacy promise?", self.privacy()
        yield "What follows for the best setting?" if is_sweep else "What follows?", self.advice()

    def legend(self) -> Sentences:
        if self.loss != self.point.loss_name:
            yield f"The {self.loss}, or {self.point.loss_name}, is the share of wrong predictions."
        else:
            yield {
                "lowest": f"A lower {self.loss} counts as better.",
                "highest": f"A higher {self.loss} is better, and a positive gap is a fall in it.",
            }.get(self.point.best, f"The {self.loss} is best at {self.point.target}.")
        if self.point.samples:
            yield "K clients take part, and each trains on n records."
        yield "A run is one training."
        if len(self.analysis.points) > 1:
            yield "A point is one setting of the study."
        yield "Brackets hold 95% intervals, and a table's ± is the longer side of one."

    def leaks(self) -> Sentences:
        if self.findings.most_exposed is None:
            return
        point = self.analysis.points[self.findings.most_exposed]
        assert point.audit
        if len(self.analysis.points) > 1:
            keys = {key: value for key, value in point.settings.items() if key != "seed"}
            if keys:
                yield f"Records leak most{self._where(keys).removeprefix(',')}."
            if "seed" in point.settings:
                yield "These figures are the first seed's."
            yield describe_leaks(point.audit)
        auc = {level: Digits().interval(attack.auc) for level, attack in point.audit.attack.items()}
        yield (
            "A record or client is given away if its loss is clearly better in the runs that train "
            f"on it. An attack on the losses tells who was trained on with an AUC of "
            f"{auc['records']} for records and {auc['clients']} for clients, where 0.5 is a guess "
            "and 1 is certainty."
        )
        if (rate := point.audit.likelihood_ratio["records"]["0.01"]).value is not None:
            yield (
                "At a false-positive rate of 0.01, the likelihood-ratio attack has a true-positive "
                f"rate of {Digits().interval(rate)} on records."
            )

    def differences(self) -> Sentences:
        """Give each point's change in the participation gap, for a study with a baseline."""
        points, name = self.analysis.points, "participation"
        changes = [(points[each.point], each.reported[name]) for each in self.analysis.comparisons]
        changes = [(point, change) for point, change in changes if change.value is not None]
        if self.analysis.baseline is None or not changes or "seed" in self.point.settings:
            return
        digits = Digits.of_risks(points).showing_signs(change for _, change in changes)
        parts = [f"{digits.interval(change)} for {point.label}" for point, change in changes]
        yield (
            f"Against {points[self.analysis.baseline].label}, the {GAP_NAMES[name]} changes by "
            f"{listed(parts)}."
        )

    def ranking(self) -> Sentences:
        if not self.findings.ranking:
            return
        first, *others = self.findings.ranking

        def named(rivals: list[Rival]) -> str:
            return listed([f"{rival.label} at {self.number(rival.risk)}" for rival in rivals])

        where = self._where(self.findings.ranked_at)
        yield f"On {self.whom()}{where}, the best measured is {named([first])}."
        if beaten := [rival for rival in others if rival.is_beaten]:
            subject = "Allowing for the number of comparisons, it" if len(others) > 1 else "It"
            yield f"{subject} is clearly better than {named(beaten)}."
        if close := [rival for rival in others if not rival.is_beaten]:
            yield f"{self.evidence} cannot tell it from {named(close)}."

    def setting(self) -> Sentences:
        if self.best.label:
            yield f"The setting is {self.best.label}."
        yield from self.risk()
        if len(self.best.points) > 1:
            yield "Risks and gaps are means over the seeds, and other figures are the first seed's."

    def risk(self) -> Sentences:
        point, risk = self.point, self.interval(self.reported[self.best.role])
        if self.reported[self.best.role].value is None:
            return
        weights = ""
        if point.pool_size and point.unweighted and self.reported.scope != "beyond_pool":
            weights = ", weighted by their size"
        yield f"On {self.whom()}{weights}, the {self.loss} is {risk}."
        if self.best.picked_from > 1 and self.reported[self.best.role].low is not None:
            yield "That interval allows for picking the best."
        if point.training == "alone":
            yield f"Each {self.noun} trained alone, so there is no model for a new one."
        else:
            yield from self._beyond_pool()
        if point.shared and point.training != "alone":
            shared = self.interval(point.shared["risk"]["unseen"])
            yield f"That is for {SCORED[point.scored]}, and the shared model's is {shared}."
        if point.audit:  # the headline may have other news
            yield f"On the training data the model has {self.interval(self.reported['train'])}."
        if self.best.trivial is not None:
            yield f"A predictor that ignores its input has {self.number(self.best.trivial)}."
        if point.certificate and self.best.certificate_confidence:
            yield (
                f"With probability {percent(self.best.certificate_confidence)}, the first run's "
                f"final model averages at most {self.number(point.certificate.limit)} on new "
                f"{self.noun}s."
            )

    def _beyond_pool(self) -> Sentences:
        if not (beyond := self.point.beyond_pool):
            return
        mean, new, observed = beyond.risk["unseen"], beyond.new_client, beyond.observed
        if mean.low is not None and self.reported.scope != "beyond_pool":
            yield f"Over new {self.noun}s like these, the mean is {self.interval(mean)}."
        if new.low is not None:
            ends = f"{self.number(new.low)} to {self.number(new.high)}"
            yield f"Of new {self.noun}s like these, 19 in 20 would measure from {ends}."
        elif observed:
            yield (
                f"Left out, the {beyond.clients:,} {self.noun}s measured from "
                f"{self.number(observed.low)} to {self.number(observed.high)}. A new one like them "
                f"measures in that range with probability {observed.probability:.0%}."
            )

    def gaps(self) -> Sentences:
        steps = {
            "out_of_sample": f"From the training records to new records of the same {self.noun}s",
            "participation": f"From there to {self.noun}s that never took part",
        }
        for name, step in steps.items():
            if (gap := self.reported[name]).value is not None:
                doubt = ", which cannot be told from zero" if self.best.verdicts[name] == 0 else ""
                yield f"{step}, the {GAP_NAMES[name]} is {self.interval(gap)}{doubt}."
        verdicts = self.best.verdicts.values()
        if self.best.larger_gap:
            yield f"The {GAP_NAMES[self.best.larger_gap]} is larger."
        elif 1 in verdicts and None not in verdicts:
            yield f"{self.evidence} cannot tell which is larger."

    def tail(self) -> Sentences:
        point, nouns = self.point, f"{self.noun}s"
        if (worst := point.worst_tenth) and worst.loss.value is not None:
            whose = f"left-out {nouns}" if point.pool_size else f"new {nouns}"
            if point.training == "alone":
                whose = nouns
            side = "less" if point.best == "highest" else "more"
            yield f"The worst tenth of {whose} measured {self.interval(worst.loss)} or {side}."
            alike = f"would show {self.number(worst.by_chance)}, from sampling noise alone"
            yield {
                None: "Some of that is sampling noise in their records.",
                True: f"Even {nouns} that were all alike {alike}.",
                False: f"That need not mean that they differ: {nouns} all alike {alike}.",
            }[self.best.clients_differ]
        if point.tail_certificate and self.best.certificate_confidence:
            yield (
                f"With probability {percent(self.best.certificate_confidence)}, nine new {nouns} "
                f"in ten would measure at most {self.number(point.tail_certificate.limit)} on the "
                "first run's final model."
            )

    def baselines(self) -> Sentences:
        for baseline in self.findings.baselines:
            change, sign = baseline.change, self.point.sign
            relation = {-sign: "clearly better than", sign: "clearly worse than"}
            yield (
                f"On {self.whom(baseline.role)}, federating is "
                f"{relation.get(change.verdict or 0, 'not clearly different from')} "
                f"{BASELINES[baseline.training]}: {self.number(change.last)} against "
                f"{self.number(change.first)}."
            )

    def trend(self, trend: Trend) -> Sentences:
        names, risk = self.analysis.names, trend.changes[self.best.role]
        if trend.key in QUESTIONS and self.point.target is None:
            replies = {-self.point.sign: "Yes.", self.point.sign: "No."}
            yield replies.get(risk.verdict or 0, f"{self.evidence} cannot tell.")
        first, last = (names.value(trend.key, value) for value in (trend.first, trend.last))
        yield (
            f"From {names.key(trend.key)} = {first} to {last}{self._where(trend.where)}, the "
            f"{self.loss} on {self.whom()} {self._moves(risk)}."
        )
        for turn in trend.turns:
            where = f"{self.number(turn['risk'])} at {names.value(trend.key, turn['value'])}"
            yield f"In between it is clearly {turn['kind']} than at either end: {where}."
        for name, words in GAP_NAMES.items():
            if None not in (trend.changes[name].first, trend.changes[name].last):
                yield f"The {words} {self._moves(trend.changes[name])}."
        verbs = {"falls": "falls", "rises": "rises", "unclear": "shows no clear change"}
        counts = [(verbs[way], count) for way, count in trend.elsewhere.items() if count]
        total = sum(trend.elsewhere.values())
        if cases := [f"{verb} in {count} of {total} cases" for verb, count in counts]:
            yield f"At other settings, the {self.loss} {listed(cases)}."

    def _moves(self, change: Change) -> str:
        first, last = self.number(change.first), self.number(change.last)
        if not change.verdict:
            return f"shows no clear change ({first}, then {last})"
        return f"{'rises' if change.verdict > 0 else 'falls'} from {first} to {last}"

    def _where(self, settings: dict[str, Any]) -> str:
        return f", at {self.analysis.names.describe(settings)}" if settings else ""

    def federating(self, sites: SiteFindings) -> Sentences:
        if "alone" not in sites.changes:
            yield "This study cannot say: it has no point where sites train alone (train.alone)."
        elif self.point.target is not None:
            yield "Judge that by another metric."
        else:
            replies = {-self.point.sign: "Yes, on average.", self.point.sign: "No, on average."}
            yield replies.get(sites.verdicts["alone"] or 0, "On average, it is not clear.")
        whose = "a site's" if self.reported.scope == "beyond_pool" else "these sites'"
        for training, change in sites.changes.items():
            if change.value is not None:
                by = self.interval(change)
                yield f"Against {BASELINES[training]}, it changes {whose} {self.loss} by {by}."
        for verb, rows in (("helps", sites.helped), ("harms", sites.harmed)):
            names = [
                f"{row['site']} ({self.number(row['federated'])} against "
                f"{self.number(row['alone'])} alone)"
                for row in rows
            ]
            if names:
                yield f"Site by site, federating clearly {verb} {listed(names)}."
        if "alone" in sites.changes and not (sites.helped or sites.harmed):
            yield "At no single site is the change clear."
        elif (sites.helped or sites.harmed) and sites.judged > MANY_SITES:
            yield "Among so many sites, a few of those are sampling noise."

    def worst_sites(self, sites: SiteFindings) -> Sentences:
        if sites.worst:
            names = (f"{site} at {self.interval(risk)}" for site, risk in sites.worst.items())
            yield f"When left out: {', then '.join(names)}."
        if sites.overlapping:
            yield f"The order is unsure: the first interval overlaps {sites.overlapping:,} more."
        if sites.judged > MANY_SITES:
            yield "Among so many, the worst were also unlucky, and may measure better next time."
        if names_below := listed(sites.below_trivial):
            yield f"At {names_below}, a predictor that ignores its input does clearly better."
        if sites.too_small:
            yield f"Too small to rank: {listed(sites.too_small)}."

    def privacy(self) -> Sentences:
        for limits in self.findings.privacy:
            yield (
                f"At epsilon {limits['epsilon']:.3g}, privacy limits the out-of-sample gap to "
                f"{self.number(limits['out_of_sample'])} and the participation gap to "
                f"{self.number(limits['participation'])}."
            )
        if self.findings.privacy:
            yield "These limits are on the expected gaps, and are known before training."

    def advice(self) -> Sentences:
        point, verdicts = self.point, self.best.verdicts
        if codes := point.codes & LEARNING.keys():
            yield LEARNING[codes.pop()][1]
        elif point.design == "audit":
            yield 'An audit\'s gaps are of its one draw. design.kind = "fresh" averages over many.'
        elif point.target is not None:
            yield "Nothing from this metric, whose gaps cancel. Judge the model by another."
        elif set(verdicts.values()) == {None} and self.reported.is_of_blocks:
            yield "Nothing yet: the gaps have no intervals."
        elif set(verdicts.values()) == {None}:
            key = "design.draws" if point.design == "paper" else "design.runs"
            remedy = f"Raise {key}" if point.design else "Add runs on new draws"
            yield f"Nothing yet: there are too few independent draws. {remedy}."
        else:
            yield from self._remedies()
            if self.reported.scope in ("pool", "these_sites"):
                yield f"That is for these {point.pool_size:,} {self.noun}s."
            if point.by_round and point.round != max(point.by_round):
                yield f"That is for round {point.round}, and the training went on."
            for name, runs in self.best.runs_to_show.items():
                yield f"About {runs:,} runs would show a true {GAP_NAMES[name]} of that size."

    def _remedies(self) -> Sentences:
        noun, verdicts = self.noun, self.best.verdicts
        if self.best.beats_trivial is False:
            yield f"On {self.whom()} the model is not clearly better than ignoring the input."
        if verdicts["participation"] is not None:
            most = self.number(self.reported["participation"].high)
            yield {
                1: f"A test on the {noun}s that trained the model is too kind to it, even on new "
                f"records, so test it on other {noun}s.",
                0: f"{noun.title()}s that take no part are not clearly worse off, though they may "
                f"be by up to {most}.",
                -1: f"{noun.title()}s that took no part did better than those that did.",
            }[verdicts["participation"]]
        if self.best.larger_gap == "participation" and self.point.scored != "shared":
            yield f"The participation gap is what taking part is worth to a {noun}."
        elif self.best.larger_gap == "participation":
            yield f"Try more {noun}s before more records from each."
        elif self.best.larger_gap:
            yield f"Try more records from each {noun} before more {noun}s."
        elif verdicts["participation"] == verdicts["out_of_sample"] == 1:
            yield f"Both gaps are real, so try more {noun}s and more records from each."
        elif verdicts["out_of_sample"] == 1:
            yield "More records should narrow the out-of-sample gap."
