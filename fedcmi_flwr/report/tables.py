"""The tables as text, which the terminal, the page, a notebook and LaTeX all show."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analysis.intervals import Estimate, Estimates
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
from fedcmi_flwr.study.display_names import SHORT_NAMES, format_value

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

    def __init__(
        self, analysis: Analysis, room: int = ROOM_ON_A_PAGE, *, for_paper: bool = False
    ) -> None:
        """`for_paper` gives every estimate both ends of its interval, however wide that is."""
        self.analysis, self.points, self.for_paper = analysis, analysis.points, for_paper
        self.digits, self.settings = Digits.of_risks(self.points), _settings(analysis)
        if for_paper:
            gaps = (point.reported[name] for point in self.points for name in GAP_HEADERS)
            self.digits = self.digits.showing_signs(gaps)
        self.cell = self.digits.interval if for_paper else self.digits.plus_minus
        width = sum(max(map(len, [name, *cells])) + 2 for name, cells in self.settings.items())
        self.is_numbered = width > room
        numbers = {"point": [str(point.point) for point in self.points]}
        self.labels = numbers if self.is_numbered else self.settings

    def _table(self, title: str, row: Callable[[PointResult], Row], caption: str = "") -> TextTable:
        columns = _columns([row(point) for point in self.points])
        return TextTable(title, self.labels | columns, len(self.labels), caption)

    def _secondary(self, estimate: Estimate, digits: Digits) -> str:
        """Format an estimate whose interval only a paper has room for."""
        return digits.interval(estimate) if self.for_paper else digits.number(estimate.value)

    def _risks_and_gaps(self, risk: Estimates, gap: Estimates) -> Row:
        risks = {name: self._secondary(risk[name], self.digits) for name in RISKS}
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
        if left_out := _left_out(points):
            caption += f". Clients left out: {left_out}"
        yield self._table(
            title, lambda p: self._risks_and_gaps(p.reported.risk, p.reported.gap), caption
        )
        if any(point.tuned for point in points):
            caption = "Chosen by pilot runs, on data that no result includes"
            if any("tuned-at-edge" in point.codes for point in points):
                caption += ". * is at the edge of the values that were tried"
            yield self._table("Tuned values", self._tuned, caption)

    def _tuned(self, point: PointResult) -> Row:
        return {
            self.analysis.names.key(key): format_value(value)
            + ("*" if key in point.at_edge else "")
            for key, value in point.tuned.items()
        }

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
        return {header: self.cell(estimate) for header, estimate in estimates.items()}

    def comparisons(self, *, brief: bool = False) -> Iterator[TextTable]:
        """Yield each point less its baseline. A `brief` table fits a terminal."""
        if not (comparisons := self.analysis.comparisons):
            return
        names = {"unseen": "unseen", **GAP_HEADERS}
        if any(point.training == "alone" for point in self.points):
            names = {"val": "val", **names}
        changes = (each.reported[name] for each in comparisons for name in names)
        digits = Digits.of_risks(self.points).showing_signs(changes)
        cell = digits.plus_minus if brief else digits.interval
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
        if not all(comparison.paired for comparison in comparisons):
            caption += ". Points with other clients or sizes share no draws, and are not paired"
        yield TextTable("Paired comparisons", _columns(rows), len(self.labels) + 1, caption)

    def _baseline(self, comparison: Comparison) -> str:
        if self.is_numbered:
            return f"point {comparison.baseline}"
        if "name" in self.labels:
            return self.points[comparison.baseline].name
        changes = comparison.changes.items()
        return (
            ", ".join(
                self.analysis.names.value(key, old) for key, (old, _) in changes if old is not None
            )
            or "the default"
        )

    def bounds(self, *, every: bool) -> Iterator[TextTable]:
        """Yield the information and the first two bounds, and with `every` the other bounds."""
        if all(term.value is None for p in self.points for term in p.information.values()):
            return
        given, nats = bounds_given(self.points), Digits(".5f")

        def bounds(point: PointResult, names: list[str]) -> Row:
            return {name: self.cell(point.gap_bound[name]) for name in names}

        def row(point: PointResult) -> Row:
            return {
                "I(L;V)": self._secondary(point.information["participation"], nats),
                "I(L;U|V)": self._secondary(point.information["out_of_sample"], nats),
                "total gap": self.cell(point.gap["total"]),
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
            "participation": self.cell(point.reported["participation"]),
            "its limit": self.digits.number(limits.participation if limits else None),
            "out-of-sample": self.cell(point.reported["out_of_sample"]),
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


def _left_out(points: Sequence[PointResult]) -> str:
    """Say how many clients no run could draw, and why."""
    counts = {
        "set aside for tuning": [point.pilot_clients for point in points],
        "with too few records": [point.too_small for point in points],
    }
    parts = [f"{either(f'{n:,}' for n in each)} {why}" for why, each in counts.items() if any(each)]
    pools = either(f"{point.pool_size:,}" for point in points if point.pool_size)
    return f"{' and '.join(parts)}, which leaves {pools}" if parts else ""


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


def _rate_cells(rates: Estimates, prefix: str = "") -> Row:
    return {
        f"{prefix}TPR at {percent(float(rate))} FPR": Digits(".4f").interval(estimate)
        for rate, estimate in rates.items()
    }


def _attack_cells(audit: AuditResult, level: str, count: int) -> Row:
    attack, digits = audit.attack[level], Digits()
    cells = {"flagged": f"{audit.flagged[level]} of {count}", "AUC": digits.interval(attack.auc)}
    for rate in attack.rates:
        cells[f"threshold TPR at {rate.false_positive:.0%} FPR"] = (
            digits.interval(rate.true_positive)
            if rate.true_positive
            else f"needs {rate.runs_needed} runs"
        )
    cells |= _rate_cells(audit.likelihood_ratio[level], "LiRA ")
    cells["epsilon is at least"] = f"{math.floor(100 * audit.epsilon[level]) / 100:.2f}"
    if (claim := audit.claimed_epsilon[level]) is not None:
        cells["claimed epsilon"] = f"{claim:.3g}"
    return cells


def audit_tables(audit: AuditResult, *, top: int) -> Iterator[TextTable]:
    """Yield the attack's figures, and then the `top` most exposed clients and records."""
    digits, frames = Digits(), {"clients": audit.clients, "records": audit.records}
    cells = {level: _attack_cells(audit, level, len(frame)) for level, frame in frames.items()}
    measures = list(cells["records"] | cells["clients"])
    columns = {"measure": measures} | {
        level: [column.get(name, MISSING) for name in measures] for level, column in cells.items()
    }
    caption = (
        f"An AUC of 0.5 is a guess. Expect up to {audit.false_discovery:.0%} of flags to be false. "
        "TPR and FPR are true- and false-positive rates, with 95% intervals: of a threshold for "
        "each record or client, and of the likelihood-ratio attack (LiRA). Epsilon is for "
        f"replacing one, at delta {audit.delta:g}, and its lower limit has 95% confidence."
    )
    title = f"Audit: how well the {audit.loss_name} tells who was trained on"
    yield TextTable(title, columns, 1, caption)
    if audit.groups:
        rows = [
            {"group": f"{group.column} = {group.value}"}
            | {"flagged": f"{group.flagged:,} of {group.records:,}"}
            | _rate_cells(dict(list(group.likelihood_ratio.items())[:2]))
            for group in audit.groups
        ]
        caption = "The likelihood-ratio attack on each group's records, with 95% intervals."
        yield TextTable.of_rows("Exposure by group", rows, 1, caption)
    for level, frame in frames.items() if top else ():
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
