"""The tables, as text, for both the terminal and the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analyzer.results import SHORT_NAMES, Analysis, Exposure, PointResult, spell
from fedcmi_flwr.report.words import MISSING, Digits, loss_name

Cell = Callable[[PointResult], str]
ROOM_FOR_SETTINGS = 11  # what the numbers leave of 80 columns


@dataclass(frozen=True)
class Table:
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
    shared = {name: {getattr(point, name) for point in points} for name in forms}
    sizes = [forms[k].format(*v) for k, v in shared.items() if len(v) == 1 and v != {None}]
    losses = dict.fromkeys(loss_name(point.loss) for point in points)
    return ", ".join([" or ".join(losses), *sizes]).replace(", 1 runs", ", 1 run")


class Tables:
    """An analysis's tables of one row a point. They share their precision and their row labels."""

    def __init__(self, analysis: Analysis) -> None:
        self.estimator, self.points = analysis.estimator, analysis.points
        self.digits = Digits.of_risks(self.points)
        self.settings = _settings(self.points)
        width = sum(max(map(len, [name, *cells])) + 2 for name, cells in self.settings.items())
        numbers = {"point": [str(point.point) for point in self.points]}
        self.labels = self.settings if width <= ROOM_FOR_SETTINGS else numbers

    def _table(self, title: str, cells: Mapping[str, Cell], caption: str = "") -> Table:
        columns = {name: [cell(point) for point in self.points] for name, cell in cells.items()}
        return Table(title, self.labels | columns, len(self.labels), caption)

    def _each(
        self, names: Mapping[str, str], cell: Callable[[PointResult, str], str]
    ) -> dict[str, Cell]:
        def column(name: str) -> Cell:
            return lambda point: cell(point, name)

        return {header: column(name) for name, header in names.items()}

    def gaps(self) -> Iterator[Table]:
        if self.labels is not self.settings:
            yield Table("Points", self.labels | self.settings, 1 + len(self.settings))
        split = any(point.unweighted for point in self.points)
        yield self._gaps("Risks and gaps" + ", weighted by client size" * split, vars)
        if split:
            yield self._gaps("With each client counting once", lambda p: p.unweighted or vars(p))

    def _gaps(self, title: str, of: Callable[[PointResult], Mapping[str, Any]]) -> Table:
        risks = self._each(
            {r: r for r in RISKS}, lambda p, r: self.digits.number(of(p)["risk"][r].value)
        )
        levels = {"participation": "participation", "out_of_sample": "out-of-sample"}
        gaps = self._each(levels, lambda p, gap: self.digits.span(of(p)["gap"][gap]))
        caption = "participation = unseen - val; out-of-sample = val - train; 95% intervals"
        return self._table(title, risks | gaps, caption)

    def bounds(self, *, every: bool) -> Iterator[Table]:
        information = [estimate for p in self.points for estimate in p.information.values()]
        if all(estimate.value is None for estimate in information):
            return
        nats = Digits(".5f")
        levels = {"participation": "I(L;V)", "out_of_sample": "I(L;U|V)"}
        cells = self._each(levels, lambda p, level: nats.number(p.information[level].value))
        cells["total gap"] = lambda p: self.digits.interval(p.gap["total"])
        given = bounds_given(self.points)
        columns = self._each(
            {b: b for b in given}, lambda p, b: self.digits.interval(p.gap_bound[b])
        )
        first, rest = (dict(list(columns.items())[part]) for part in (slice(2), slice(2, None)))
        title = f"Information in nats, and bounds on the total gap ({self.estimator} estimator)"
        yield self._table(title, cells | first)
        if every and rest:
            yield self._table("Other bounds on the total gap", rest)
        if any(point.bias for point in self.points):
            yield self._table(
                "The paper estimator's bias",
                self._each({b: f"{b} over pooled" for b in first}, self._over_pooled)
                | self._each({b: f"{b} chance" for b in first}, self._by_chance),
                "Chance is what it gives for bits that had no part in the training",
            )

    def _over_pooled(self, point: PointResult, bound: str) -> str:
        excess, whole = point.bias.get(bound, {}).get("over_pooled"), point.gap_bound[bound].value
        return self.digits.number(excess) + (f" ({excess / whole:.0%})" if whole and excess else "")

    def _by_chance(self, point: PointResult, bound: str) -> str:
        return self.digits.number(point.bias.get(bound, {}).get("by_chance"))

    def guarantees(self) -> Iterator[Table]:
        number, interval = self.digits.number, self.digits.interval
        if any(point.certificate for point in self.points):
            yield self._table(
                "Certificates",
                {
                    "unseen clients": lambda p: str(c.clients) if (c := p.certificate) else MISSING,
                    "their risk": lambda p: number(c.unseen if (c := p.certificate) else None),
                    "at most": lambda p: number(c.limit if (c := p.certificate) else None),
                },
                "Each holds with probability 95%, for run 0's last model on new clients",
            )
        if private := [point.privacy for point in self.points if point.privacy]:

            def limit(point: PointResult, name: str) -> str:
                return number(getattr(point.privacy, name, None))

            levels = " or ".join(dict.fromkeys(limits.level for limits in private))
            yield self._table(
                "Measured gaps, and the limits that privacy puts on them",
                {
                    "epsilon": lambda p: f"{p.privacy.epsilon:.3g}" if p.privacy else MISSING,
                    "participation": lambda p: interval(p.gap["participation"]),
                    "its limit": lambda p: limit(p, "participation"),
                    "out-of-sample": lambda p: interval(p.gap["out_of_sample"]),
                    "limit": lambda p: limit(p, "out_of_sample"),
                },
                f"Epsilon is for replacing one {levels}, over the whole training, at delta "
                f"{max(limits.delta for limits in private):.2g} or less",
            )

    def percentiles(self) -> Iterator[Table]:
        for role, whose in (("val", "participating"), ("unseen", "unseen")):

            def cell(point: PointResult, rank: str, role: str = role) -> str:
                return self.digits.number(point.percentiles[role][rank].value)

            ranks = {rank: f"{rank}%" for rank in self.points[0].percentiles[role]}
            yield self._table(
                f"Percentiles of {whose} clients' held-out loss", self._each(ranks, cell)
            )


def bounds_given(points: Sequence[PointResult]) -> list[str]:
    names = points[0].gap_bound
    return [name for name in names if any(p.gap_bound[name].value is not None for p in points)]


def _settings(points: Sequence[PointResult]) -> dict[str, list[str]]:
    """A column for whatever tells the points apart."""
    columns = {
        SHORT_NAMES.get(key, key.removeprefix("train.").removesuffix(".name")): [
            point.settings.get(key) for point in points
        ]
        for key in dict.fromkeys(key for point in points for key in point.settings)
    }
    columns["runs"] = [point.runs for point in points]
    texts = {k: [MISSING if v is None else spell(v) for v in cells] for k, cells in columns.items()}
    return {name: cells for name, cells in texts.items() if len(set(cells)) > 1}


def audit(found: Exposure, *, top: int) -> Iterator[Table]:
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
    yield Table(
        f"Audit: how well the {loss_name(found.loss)} tells who was trained on",
        columns,
        1,
        f"An AUC of 0.5 is chance. Expect up to {found.false_discovery:.0%} of flags to be false.",
    )
    for level, frame in frames.items():
        head = frame.head(top)
        names = {key: list(map(str, head[key])) for key in ("record", "client") if key in head}
        findings = {
            "flagged": ["yes" if flagged else "no" for flagged in head.flagged],
            "AUC": list(map(digits.number, head.auc)),
            "loss shift": list(map(digits.number, head["shift"])),
            "nats": list(map(digits.number, head.information)),
        }
        yield Table(f"The most exposed {level}", names | findings, len(names))
