"""The tables as text, which the terminal, the page, a notebook and LaTeX all show."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analysis.intervals import Estimates
from fedcmi_flwr.report.formatting import (
    MISSING,
    SCORED,
    Digits,
    either,
    loss_name,
    percent,
    scope_of,
)
from fedcmi_flwr.results.objects import Analysis, AuditResult, Comparison, PointResult, Sites
from fedcmi_flwr.results.risks import LEAST_TO_RANK
from fedcmi_flwr.results.selection import SHARED
from fedcmi_flwr.study.display_names import SHORT_NAMES

Row = dict[str, str]  # cells, by header
GAP_HEADERS = {"participation": "participation", "out_of_sample": "out-of-sample"}
# Characters for a row's settings, beyond which the points are numbered.
ROOM_IN_A_TERMINAL, ROOM_ON_A_PAGE = 11, 48
MOST_SITES = 20


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: dict[str, list[str]]
    labels: int  # how many of the first columns say what a row is
    caption: str = ""

    @classmethod
    def of_rows(cls, title: str, rows: Sequence[Row], labels: int, caption: str = "") -> Self:
        return cls(title, _columns(rows), labels, caption)

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*self.columns.values(), strict=True))


def subject(analysis: Analysis) -> str:
    """Say what all the points have in common."""
    points, parts = analysis.points, [loss_name(analysis.points)]
    if any(point.scored != "shared" or point.loss.startswith(SHARED) for point in points):
        parts[0] += f" of {either(SCORED[point.scored] for point in points)}"
    forms = {"clients": "K = {}", "samples": "n = {}", "runs": "{} runs", "round": "round {}"}
    if scope_of(points):  # blocks leave out different clients in each run
        del forms["clients"]
    for name, form in forms.items():
        first, *others = {getattr(point, name) for point in points}
        if first and not others:
            parts.append("1 run" if (name, first) == ("runs", 1) else form.format(first))
    return ", ".join(parts)


class Tables:
    """An analysis's tables of one row a point. They share their precision and their row labels."""

    def __init__(self, analysis: Analysis, room: int = ROOM_ON_A_PAGE) -> None:
        self.analysis, self.points = analysis, analysis.points
        self.digits, self.settings = Digits.of_risks(self.points), _settings(analysis)
        width = sum(max(map(len, [name, *cells])) + 2 for name, cells in self.settings.items())
        self.is_numbered = width > room
        numbers = {"point": [str(point.point) for point in self.points]}
        self.labels = numbers if self.is_numbered else self.settings

    def _table(self, title: str, row: Callable[[PointResult], Row], caption: str = "") -> TextTable:
        columns = _columns([row(point) for point in self.points])
        return TextTable(title, self.labels | columns, len(self.labels), caption)

    def _risks_and_gaps(self, risk: Estimates, gap: Estimates) -> Row:
        risks = {name: self.digits.number(risk[name].value) for name in RISKS}
        return risks | {text: self.digits.interval(gap[name]) for name, text in GAP_HEADERS.items()}

    def main(self) -> Iterator[TextTable]:
        """Yield the reported risks and gaps, after the key to their rows if those are numbered."""
        points = self.points
        if self.is_numbered:
            yield TextTable("Points", self.labels | self.settings, 1 + len(self.settings))
        title = "Risks and gaps"
        if any(point.shared for point in points):
            title += f" of the {either(point.scored for point in points)} model"
        if scope := scope_of(points):
            title += f", {scope}"
        elif any(point.unweighted for point in points):
            title += ", weighted by client size"
        signs = "participation = unseen - val; out-of-sample = val - train"
        if any(point.best == "highest" for point in points):
            signs = "participation = val - unseen; out-of-sample = train - val"
        caption = (
            "val is on new records of the clients that took part, and unseen on other clients; "
            f"{signs}; 95% intervals"
        )
        yield self._table(
            title, lambda p: self._risks_and_gaps(p.reported.risk, p.reported.gap), caption
        )

    def other_gaps(self) -> Iterator[TextTable]:
        """Yield the risks and gaps under the other weightings, and those of the shared model."""
        scopes = {point.reported.scope for point in self.points}
        if "beyond_pool" in scopes:
            yield from self._variant("For these sites, weighted by their size", "these_sites")
        yield from self.groups()
        if not scope_of(self.points):
            yield from self._variant("With each client counting once", "unweighted")
        if "beyond_pool" not in scopes and any(p.beyond_pool and p.runs for p in self.points):
            title = "Beyond the pool: new clients like these, each counting once"
            yield self._table(title, self._beyond_pool)
        yield from self._variant(
            "The shared model, without adaptation or personal tensors", "shared"
        )

    def groups(self) -> Iterator[TextTable]:
        """Yield the risks and gaps for each value of the columns in `data.groups`."""
        rows = [
            {header: cells[point.point] for header, cells in self.labels.items()}
            | {"group": f"{group.column} = {group.value}", "records": f"{group.records:,}"}
            | self._risks_and_gaps(group.risk, group.gap)
            for point in self.points
            for group in point.groups
        ]
        if rows:
            yield TextTable.of_rows("By group", rows, len(self.labels) + 1)

    def _variant(self, title: str, field: str) -> Iterator[TextTable]:
        def row(point: PointResult) -> Row:
            variant = getattr(point, field)
            return self._risks_and_gaps(**variant) if variant else {}

        if any(getattr(point, field) for point in self.points):
            yield self._table(title, row)

    def _beyond_pool(self, point: PointResult) -> Row:
        if not (beyond := point.beyond_pool):
            return {}
        gaps = {text: beyond.gap[name] for name, text in GAP_HEADERS.items()}
        estimates = {"unseen": beyond.risk["unseen"], **gaps}
        return {header: self.digits.plus_minus(estimate) for header, estimate in estimates.items()}

    def comparisons(self, *, brief: bool = False) -> Iterator[TextTable]:
        """Yield each point less its baseline. A `brief` table fits a terminal."""
        if not (comparisons := self.analysis.comparisons):
            return
        names = {"unseen": "unseen", **GAP_HEADERS}
        if any(point.training == "alone" for point in self.points):
            names = {"val": "val", **names}
        cell = self.digits.plus_minus if brief else self.digits.interval
        rows = [
            {header: cells[comparison.point] for header, cells in self.labels.items()}
            | {"less": self._baseline(comparison)}
            | {header: cell(comparison.reported[name]) for name, header in names.items()}
            for comparison in comparisons
        ]
        caption = (
            f"Changes on the same draws, with 95% intervals {scope_of(self.points)}".strip()
            + ". They do not allow for the number of comparisons"
        )
        yield TextTable("Paired comparisons", _columns(rows), len(self.labels) + 1, caption)

    def _baseline(self, comparison: Comparison) -> str:
        if self.is_numbered:
            return f"point {comparison.baseline}"
        if "name" in self.labels:
            return self.points[comparison.baseline].name
        changes = comparison.changes.items()
        return ", ".join(self.analysis.names.value(key, old) for key, (old, _) in changes)

    def bounds(self, *, every: bool) -> Iterator[TextTable]:
        """Yield the information and the first two bounds, and with `every` the other bounds."""
        if all(term.value is None for p in self.points for term in p.information.values()):
            return
        given, nats = bounds_given(self.points), Digits(".5f")

        def bounds(point: PointResult, names: list[str]) -> Row:
            return {name: self.digits.plus_minus(point.gap_bound[name]) for name in names}

        def row(point: PointResult) -> Row:
            return {
                "I(L;V)": nats.number(point.information["participation"].value),
                "I(L;U|V)": nats.number(point.information["out_of_sample"].value),
                "total gap": self.digits.plus_minus(point.gap["total"]),
                **bounds(point, given[:2]),
            }

        estimator = self.analysis.estimator
        title = f"Information in nats, and bounds on the total gap ({estimator} estimator)"
        yield self._table(title, row)
        if every and given[2:]:
            yield self._table("Other bounds on the total gap", lambda p: bounds(p, given[2:]))
        if any(point.bias for point in self.points):
            caption = "By chance is what it gives for bits that had no part in the training"
            yield self._table("The paper estimator's bias", self._bias, caption)

    def _bias(self, point: PointResult) -> Row:
        return {
            f"{bound} {gauge.replace('_', ' ')}": self.digits.number(value)
            for bound, gauges in point.bias.items()
            for gauge, value in gauges.items()
        }

    def guarantees(self) -> Iterator[TextTable]:
        """Yield the certificates, and the limits that privacy gives."""
        if given := list(filter(None, (p.certificate or p.tail_certificate for p in self.points))):
            caption = (
                f"Each holds with probability {percent(given[0].confidence)}, for run 0's last "
                "model on new clients"
            )
            yield self._table("Certificates", self._certificate, caption)
        if private := [point.privacy for point in self.points if point.privacy]:
            levels = either(limits.level for limits in private)
            deltas = either(f"{limits.delta:.2g}" for limits in private)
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
            "participation": self.digits.plus_minus(point.reported["participation"]),
            "its limit": self.digits.number(limits.participation if limits else None),
            "out-of-sample": self.digits.plus_minus(point.reported["out_of_sample"]),
            "and its limit": self.digits.number(limits.out_of_sample if limits else None),
        }

    def sites(
        self, sites: Sites, *, most: int = MOST_SITES, brief: bool = False
    ) -> Iterator[TextTable]:
        """Yield the worst sites, and what federating changes. A `brief` table fits a terminal."""
        top, cell = (
            sites.table.head(most),
            self.digits.plus_minus if brief else self.digits.interval,
        )

        def cells(names: list[str]) -> dict[str, list[str]]:
            return {
                name.replace("_", " "): list(map(cell, sites.estimates(name, most)))
                for name in names
            }

        ranks = [MISSING if pd.isna(rank) else str(rank) for rank in top["rank"]]
        columns = {
            "site": top.site.tolist(),
            "records": [f"{count:,}" for count in top.records],
            "rank": pd.Series(ranks).mask(top.too_small, "too small").tolist(),
            **cells(site_columns(sites)),
        }
        caption = f"With 95% intervals. Rank 1 is the worst {sites.ranked_by.replace('_', ' ')}."
        if top.too_small.any():
            caption += f" A rank needs {LEAST_TO_RANK} records, and more where a class is rare."
        if top.trivial.notna().any() and not brief:
            columns["trivial"] = list(map(self.digits.number, top.trivial))
            caption += " The trivial predictor gives all records of all sites one answer."
        if len(top) < len(sites.table):
            caption += f" These are {len(top)} of {len(sites.table):,}, and sites.csv has all."
        yield TextTable(f"Each site's {sites.point.loss_name}", columns, 1, caption)
        if sites.baselines and not brief:
            names = [f"federated_less_{training}" for training in sorted(sites.baselines)]
            if "pooled" in sites.baselines:
                names.append("pooled")
            caption = "Paired record by record, and not adjusted for the number of sites."
            for training, baseline in sorted(sites.baselines.items()):
                if baseline.label != training:
                    caption += f" Here {training} is {baseline.label}."
            changes = {"site": columns["site"]} | cells(names)
            yield TextTable("What federating changes", changes, 1, caption)


def bounds_given(points: Sequence[PointResult]) -> list[str]:
    """Return the names of the bounds that any of the points has."""
    names = points[0].gap_bound
    return [name for name in names if any(p.gap_bound[name].value is not None for p in points)]


def site_columns(sites: Sites) -> list[str]:
    """Return the measured columns to show side by side. A pooled baseline is shown apart."""
    names = ["left_out", sites.point.training, "alone"]
    return [name for name in dict.fromkeys(names) if sites.table[name].notna().any()]


def _columns(rows: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    headers = dict.fromkeys(header for cells in rows for header in cells)
    return {header: [cells.get(header, MISSING) for cells in rows] for header in headers}


def _settings(analysis: Analysis) -> dict[str, list[str]]:
    """Return a column for whatever tells the points apart."""
    points, names = analysis.points, analysis.names
    headers = {
        key: names.key(key, SHORT_NAMES.get(key, re.sub(r"^(train|privacy)\.|\.name$", "", key)))
        for point in points
        for key in point.settings
    }
    taken, columns = Counter(headers.values()), {}
    for key, header in headers.items():
        values = [point.settings.get(key) for point in points]
        cells = [MISSING if value is None else names.value(key, value) for value in values]
        columns[header if taken[header] == 1 else key] = cells  # as train.clip and privacy.clip
    if all(point.name for point in points):
        columns = {"name": [point.name for point in points]}
    columns["scored"] = [point.scored for point in points]
    columns["runs"] = [str(point.runs) for point in points]
    return {header: cells for header, cells in columns.items() if len(set(cells)) > 1}


def audit_tables(audit: AuditResult, *, top: int) -> Iterator[TextTable]:
    """Yield the attack's figures, and then the `top` most exposed clients and records."""
    digits, frames = Digits(), {"clients": audit.clients, "records": audit.records}
    rates = (rate.false_positive for rate in audit.attack["clients"].rates)
    columns = {"measure": ["flagged", "AUC", *(f"caught at {r:.0%} false alarms" for r in rates)]}
    for level, frame in frames.items():
        attack = audit.attack[level]
        columns[level] = [f"{audit.flagged[level]} of {len(frame)}", digits.interval(attack.auc)]
        for rate in attack.rates:
            needs = f"needs {rate.runs_needed} runs"
            columns[level].append(
                digits.interval(rate.true_positive) if rate.true_positive else needs
            )
    caption = (
        f"An AUC of 0.5 is a guess. Expect up to {audit.false_discovery:.0%} of flags to be false. "
        "More runs would place the thresholds better, and catch more."
    )
    title = f"Audit: how well the {audit.loss_name} tells who was trained on"
    yield TextTable(title, columns, 1, caption)
    for level, frame in frames.items():
        head = frame.head(top)
        names = {key: list(map(str, head[key])) for key in ("record", "client") if key in head}
        exposure = {
            "flagged": ["yes" if flagged else "no" for flagged in head.flagged],
            "AUC": list(map(digits.number, head.auc)),
            "shift": list(map(digits.number, head["shift"])),
            "information": list(map(digits.number, head.information)),
        }
        caption = "Shift is how far training on it improves its loss. Information is in nats."
        yield TextTable(f"The most exposed {level}", names | exposure, len(names), caption)
