"""What the terminal, the page and a notebook open with: a headline, and a few questions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fedcmi_flwr.report import sites, words
from fedcmi_flwr.report.findings import DOUBTS, Findings
from fedcmi_flwr.report.trends import Sweep
from fedcmi_flwr.report.words import Digits
from fedcmi_flwr.results.objects import Analysis, AuditResult, PointResult
from fedcmi_flwr.results.sites import Sites

Part = tuple[str, Iterable[str]]  # a question, and the sentences that answer it
DIVISION = "Where does the difference come from?"
WORTH = "Is federating worth it?"
PRIVACY = "What does privacy promise?"
FOLLOWS = "What follows?"
WAYS = {"federated": "", "alone": "trained alone, ", "pooled": "with all the records pooled, "}


@dataclass(frozen=True)
class Answer:
    headline: str
    parts: list[tuple[str, str]]  # each question, with its answer
    legend: str  # what a new reader needs for the rest


def answer(analysis: Analysis, leading: Sites | None = None) -> Answer:
    """`leading` are the sites of a study that is about them."""
    if not any(point.runs for point in analysis.points):
        return Answer("There is no run to measure.", [], "")
    digits = Digits.of_risks(analysis.points)
    if leading:
        found = Findings(words.beyond(leading.point), digits, is_beyond=True, noun="site")
        headline, parts = _headline(found), _of_sites(found, leading)
    else:
        sweep = Sweep(words.beyond_blocks(analysis), digits)
        found, parts = sweep.best, _of_points(sweep)
        headline = _headline(found, len(sweep.points))
        if found.point.audit and len(analysis.points) == 1:
            headline = words.leaks(found.point.audit)
    texts = [(question, " ".join(sentences)) for question, sentences in parts]
    legend = " ".join(_legend(found, [leading.point] if leading else analysis.points))
    return Answer(headline, [(question, text) for question, text in texts if text], legend)


def _headline(found: Findings, points: int = 1) -> str:
    start = f"at the best of {points} settings, " * (points > 1)
    text = f"{start}{WAYS[found.point._way]}{found.claim()}."
    for code in found.point.codes & DOUBTS.keys():
        text += f" {DOUBTS[code][0]}"
    return text[0].upper() + text[1:]


def _of_points(sweep: Sweep) -> Iterator[Part]:
    found, is_sweep = sweep.best, len(sweep.points) > 1
    if found.point.audit:
        yield "Who leaks?", _leaks(sweep.analysis.points)
    yield "Which is best?", sweep.ranking()
    opening = "How does the best setting do?" if is_sweep else "How well does it do?"
    risks = [*sweep.choice(), *found.risk()]
    if found.point.audit and len(sweep.analysis.points) == 1:  # the headline has other news
        train = found.digits.span(found.point.risk["train"])
        risks.append(f"On the training data the model has {train}.")
    yield opening, risks
    yield DIVISION, found.division()
    yield "How bad does it get?", found.tail()
    yield WORTH, sweep.twins()
    yield from sweep.trends()
    yield PRIVACY, _privacy(sweep.analysis.points, found.digits)
    yield "What follows for the best setting?" if is_sweep else FOLLOWS, found.consequences()


def _of_sites(found: Findings, leading: Sites) -> Iterator[Part]:
    yield "How will it do at a new site?", found.risk()
    yield DIVISION, found.division()
    yield WORTH, sites.worth(leading, found.digits)
    yield "Which sites are worst?", [*sites.worst(leading, found.digits), *found.tail()]
    yield PRIVACY, _privacy([found.point], found.digits)
    yield FOLLOWS, found.consequences()


def _leaks(points: Sequence[PointResult]) -> Iterator[str]:
    audits = [(point, point.audit) for point in points if point.audit]

    def exposure(pair: tuple[PointResult, AuditResult]) -> float:
        return pair[1].attack["records"].auc.value or 0

    point, audit = max(audits, key=exposure)
    if len(points) > 1:
        yield f"Records leak most at {point.label}. {words.leaks(audit)}"
    records, clients = (Digits().span(audit.attack[own].auc) for own in ("records", "clients"))
    yield (
        "A record or client is given away if its loss is clearly lower in the runs that train on "
        f"it. An attack on the losses tells who was trained on with an AUC of {records} for "
        f"records and {clients} for clients, where 0.5 is chance and 1 is certainty."
    )


def _privacy(points: Sequence[PointResult], digits: Digits) -> Iterator[str]:
    """The weakest promise and the strongest."""
    private = [point.privacy for point in points if point.privacy]
    epsilons = sorted((limits.epsilon for limits in private), reverse=True)
    for epsilon in dict.fromkeys(epsilons[:1] + epsilons[-1:]):
        # One epsilon promises less where it is for a record, and clients have more of them.
        alike = [limits for limits in private if f"{limits.epsilon:.3g}" == f"{epsilon:.3g}"]
        out, part = (
            digits.number(max(getattr(limits, gap) for limits in alike))
            for gap in ("out_of_sample", "participation")
        )
        yield (
            f"At epsilon {epsilon:.3g}, privacy limits the out-of-sample gap to {out} and the "
            f"participation gap to {part}."
        )
    if private:
        yield "These limits are on the expected gaps, and are known before training."


def _legend(found: Findings, points: Sequence[PointResult]) -> Iterator[str]:
    point, name = found.point, words.plain_name(found.point)
    if name != point._loss_name:
        yield f"The {name}, or {point._loss_name}, is the share of wrong predictions."
    else:
        yield {
            "lowest": f"A lower {name} counts as better.",
            "highest": f"A higher {name} is better, and a positive gap is a fall in it.",
            "zero": f"The {name} is best at 0.",
        }[point._best]
    if point.samples and not found.is_beyond:
        yield "K clients take part, and each trains on n records."
    if not found.is_beyond:
        yield (
            "A run is one training"
            + ", and a point one setting of the study" * (len(points) > 1)
            + "."
        )
    elif len(points) > 1:
        yield "A point is one setting of the study."
    yield "Brackets hold 95% intervals, and a table's ± is the longer side of one."
