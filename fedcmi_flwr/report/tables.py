"""The tables, as text, for both the terminal and the page."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.report.words import MISSING, Digits, loss_name, percent, scored
from fedcmi_flwr.results.objects import SHORT_NAMES, Analysis, AuditResult, PointResult

Row = dict[str, str]  # a point's cells, by header
RANKING = "Shift is how far training on it lowers its loss. Information is in nats."
ROLES = "val is on new records of the clients that took part, and unseen on other clients; "
BEYOND = "Means with {}, and where 19 in 20 single new clients would measure"
ROOM_FOR_SETTINGS = 11  # what the numbers leave of 80 columns
ROOM_ON_A_PAGE = 48  # beyond either, the points are numbered


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: dict[str, list[str]]
    labels: int  # how many of the first columns say what a row is
    caption: str = ""

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def subject(analysis: Analysis) -> str:
    """What all the points have in common."""
    points = analysis.points
    forms = {"clients": "K = {}", "samples": "n = {}", "runs": "{} runs", "round": "round {}"}
    if all(point._in_blocks for point in points):  # which leave out different clients in each run
        del forms["clients"]
    shared = {name: {getattr(point, name) for point in points} for name in forms}
    sizes = [forms[k].format(*v) for k, v in shared.items() if len(v) == 1 and v != {None}]
    what = " of ".join(filter(None, [loss_name(points), scored(points)]))
    return ", ".join([what, *sizes]).replace(", 1 runs", ", 1 run")


class Tables:
    """An analysis's tables of one row a point. They share their precision and their row labels."""

    def __init__(self, analysis: Analysis, room: int = ROOM_FOR_SETTINGS) -> None:
        self.estimator, self.points = analysis.estimator, analysis.points
        self.digits = Digits.of_risks(self.points)
        self.settings = _settings(self.points)
        width = sum(max(map(len, [name, *cells])) + 2 for name, cells in self.settings.items())
        numbers = {"point": [str(point.point) for point in self.points]}
        self.labels = self.settings if width <= room else numbers
        self.first_count = 1 + (self.labels is numbers)  # the main table, after any key to its rows

    def _table(self, title: str, row: Callable[[PointResult], Row], caption: str = "") -> TextTable:
        rows = [row(point) for point in self.points]
        headers = dict.fromkeys(header for cells in rows for header in cells)
        columns = {header: [cells.get(header, MISSING) for cells in rows] for header in headers}
        return TextTable(title, self.labels | columns, len(self.labels), caption)

    def gaps(self) -> Iterator[TextTable]:
        def row(found: Mapping[str, Any]) -> Row:
            return {
                **{name: self.digits.number(found["risk"][name].value) for name in RISKS},
                "participation": self.digits.span(found["gap"]["participation"]),
                "out-of-sample": self.digits.span(found["gap"]["out_of_sample"]),
            }

        if self.labels is not self.settings:
            yield TextTable("Points", self.labels | self.settings, 1 + len(self.settings))
        split = any(point.unweighted for point in self.points)
        caption = "participation = unseen - val; out-of-sample = val - train"
        if any(point._best == "highest" for point in self.points):
            caption = "participation = val - unseen; out-of-sample = train - val"
        if any(point._in_blocks for point in self.points):
            caption += "; for a design of blocks, any intervals show only the folds' luck"
        if not all(point._in_blocks for point in self.points):
            caption += "; 95% intervals"
        guesses = (self.digits.number(p.trivial) for p in self.points if p.trivial is not None)
        trivial = " or ".join(dict.fromkeys(guesses))
        start = "Over all records, a" if any(point._pool for point in self.points) else "A"
        beside = f". {start} predictor that ignores its input has {trivial}" * bool(trivial)
        title = "Risks and gaps" + ", weighted by client size" * split
        if personal := any(point.shared for point in self.points):
            title += f", of the {' or '.join(dict.fromkeys(p.scored for p in self.points))} model"
        yield self._table(title, lambda point: row(vars(point)), ROLES + caption + beside)
        if split:
            title = "With each client counting once"
            yield self._table(title, lambda point: row(point.unweighted or vars(point)), caption)
        if any(point.beyond_pool and point.runs for point in self.points):
            title = "Beyond the pool: new clients like these, each counting once"
            yield self._table(title, self._beyond, BEYOND.format("95% intervals"))
        if personal:
            title = "The shared model, without adaptation"
            caption = "It has the participants' mean in place of any personal tensors"
            table = self._table(title, lambda point: row(point.shared or vars(point)), caption)
            columns = {name: cells for name, cells in table.columns.items() if name != "scored"}
            yield TextTable(title, columns, table.labels - ("scored" in table.columns), caption)

    def _beyond(self, point: PointResult) -> Row:
        if not (wider := point.beyond_pool):
            return {}
        ends = wider.new_client.low, wider.new_client.high
        return {
            "unseen": self.digits.interval(wider.risk["unseen"]),
            "one client": MISSING if None in ends else " to ".join(map(self.digits.number, ends)),
            "participation": self.digits.interval(wider.gap["participation"]),
            "out-of-sample": self.digits.interval(wider.gap["out_of_sample"]),
        }

    def bounds(self, *, every: bool) -> Iterator[TextTable]:
        if all(found.value is None for p in self.points for found in p.information.values()):
            return
        given, nats = bounds_given(self.points), Digits(".5f")
        first, rest = given[:2], given[2:]

        def bounds(point: PointResult, names: list[str]) -> Row:
            return {name: self.digits.interval(point.gap_bound[name]) for name in names}

        def row(point: PointResult) -> Row:
            return {
                "I(L;V)": nats.number(point.information["participation"].value),
                "I(L;U|V)": nats.number(point.information["out_of_sample"].value),
                "total gap": self.digits.interval(point.gap["total"]),
                **bounds(point, first),
            }

        title = f"Information in nats, and bounds on the total gap ({self.estimator} estimator)"
        yield self._table(title, row)
        if every and rest:
            yield self._table("Other bounds on the total gap", lambda point: bounds(point, rest))
        if any(point.bias for point in self.points):
            caption = "Chance is what it gives for bits that had no part in the training"
            yield self._table("The paper estimator's bias", self._bias, caption)

    def _bias(self, point: PointResult) -> Row:
        over, chance = {}, {}
        for name, gauges in point.bias.items():
            excess, whole = gauges["over_pooled"], point.gap_bound[name].value
            share = f" ({excess / whole:.0%})" if whole and excess else ""
            over[f"{name} over pooled"] = self.digits.number(excess) + share
            chance[f"{name} chance"] = self.digits.number(gauges["by_chance"])
        return over | chance

    def guarantees(self) -> Iterator[TextTable]:
        if given := [found for p in self.points if (found := p.certificate or p.tail_certificate)]:
            caption = (
                f"Each holds with probability {percent(given[0].confidence)}, for run 0's last "
                "model on new clients"
            )
            yield self._table("Certificates", self._certificate, caption)
        if private := [point.privacy for point in self.points if point.privacy]:
            levels = " or ".join(dict.fromkeys(limits.level for limits in private))
            deltas = " or ".join(dict.fromkeys(f"{limits.delta:.2g}" for limits in private))
            caption = f"Epsilon is for replacing one {levels}, over all rounds, at delta {deltas}"
            title = "Measured gaps, and the limits that privacy puts on them"
            yield self._table(title, self._privacy, caption)

    def _certificate(self, point: PointResult) -> Row:
        cells = {}
        if mean := point.certificate:
            cells["unseen clients"] = str(mean.clients)
            cells["their risk"] = self.digits.number(mean.unseen)
            cells["mean at most"] = self.digits.number(mean.limit)
        if tail := point.tail_certificate:
            cells["unseen clients"] = str(tail.clients)
            cells["nine in ten at most"] = self.digits.number(tail.limit)
        return cells

    def _privacy(self, point: PointResult) -> Row:
        limits = point.privacy
        return {
            "epsilon": f"{limits.epsilon:.3g}" if limits else MISSING,
            "participation": self.digits.interval(point.gap["participation"]),
            "its limit": self.digits.number(limits.participation if limits else None),
            "out-of-sample": self.digits.interval(point.gap["out_of_sample"]),
            "and its limit": self.digits.number(limits.out_of_sample if limits else None),
        }

    def percentiles(self) -> Iterator[TextTable]:
        def row(role: str, point: PointResult) -> Row:
            ranks = point.percentiles[role].items()
            return {f"{rank}%": self.digits.number(found.value) for rank, found in ranks}

        for role, whose in (("val", "participating"), ("unseen", "unseen")):
            yield self._table(f"Percentiles of {whose} clients' held-out loss", partial(row, role))
        if any(point.worst_tenth for point in self.points):
            caption = "By chance is the same, had the records been dealt to the clients at random"
            yield self._table("Where the worst tenth of clients begins", self._worst, caption)

    def _worst(self, point: PointResult) -> Row:
        if not (worst := point.worst_tenth):
            return {}
        chance = self.digits.number(worst.by_chance)
        return {"measured": self.digits.span(worst.loss), "by chance": chance}


def bounds_given(points: Sequence[PointResult]) -> list[str]:
    names = points[0].gap_bound
    return [name for name in names if any(p.gap_bound[name].value is not None for p in points)]


def _settings(points: Sequence[PointResult]) -> dict[str, list[str]]:
    """A column for whatever tells the points apart."""
    keys = dict.fromkeys(key for point in points for key in point.settings)
    names = points[0]._names
    short = {k: SHORT_NAMES.get(k, re.sub(r"^(train|privacy)\.|\.name$", "", k)) for k in keys}
    short = {key: names.key(key, default) for key, default in short.items()}
    taken = Counter(short.values())  # train.clip and privacy.clip are two columns
    columns = {
        name if taken[name] == 1 else key: [
            MISSING if (own := point.settings.get(key)) is None else names.value(key, own)
            for point in points
        ]
        for key, name in short.items()
    }
    if all(point._name for point in points):
        columns = {"name": [point._name for point in points]}
    columns["scored"] = [point.scored for point in points]
    columns["runs"] = [str(point.runs) for point in points]
    return {name: cells for name, cells in columns.items() if len(set(cells)) > 1}


def audit(found: AuditResult, *, top: int) -> Iterator[TextTable]:
    digits = Digits()
    frames = {"clients": found.clients, "records": found.records}
    rates = found.attack["clients"].rates
    measures = [
        "flagged",
        "AUC",
        *(f"caught at {r.false_positive:.0%} false alarms" for r in rates),
    ]
    columns = {"measure": measures}
    for level, frame in frames.items():
        attack = found.attack[level]
        columns[level] = [
            f"{frame.flagged.sum()} of {len(frame)}",
            digits.span(attack.auc),
            *(
                digits.span(rate.true_positive)
                if rate.true_positive
                else f"needs {rate.runs_needed} runs"
                for rate in attack.rates
            ),
        ]
    yield TextTable(
        f"Audit: how well the {found._loss_name} tells who was trained on",
        columns,
        1,
        f"An AUC of 0.5 is chance. Expect up to {found.false_discovery:.0%} of flags to be false. "
        "More runs would place the thresholds better, and catch more.",
    )
    for level, frame in frames.items():
        head = frame.head(top)
        names = {key: list(map(str, head[key])) for key in ("record", "client") if key in head}
        findings = {
            "flagged": ["yes" if flagged else "no" for flagged in head.flagged],
            "AUC": list(map(digits.number, head.auc)),
            "shift": list(map(digits.number, head["shift"])),
            "information": list(map(digits.number, head.information)),
        }
        yield TextTable(f"The most exposed {level}", names | findings, len(names), RANKING)
