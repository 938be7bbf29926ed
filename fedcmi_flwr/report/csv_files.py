"""The report's tables as CSV."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, BinaryIO

import pandas as pd

from fedcmi_flwr.analysis.intervals import Estimate, Estimates
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.results.objects import Analysis

Frames = Iterable[pd.DataFrame]  # one file's rows, in parts, since each point names a whole pool


def frames(analyses: Sequence[Analysis]) -> Iterator[tuple[str, Frames]]:
    """Yield each file's name and rows."""
    analysis = analyses[0]
    first, *others = (each.to_frame() for each in analyses)
    # Only these differ between estimators, and a tidy table has each estimate once.
    differing = ["information", "gap_bound", "sqrt_bias", "fast_bias"]
    yield "results.csv", [pd.concat([first, *(f[f.quantity.isin(differing)] for f in others)])]
    yield "clients.csv", (point.client_table() for point in analysis.points)
    for name, rows in (("curves", _curves(analysis)), ("comparisons", _comparisons(analysis))):
        if records := list(rows):
            numbers = dict.fromkeys(asdict(Estimate()), float)
            yield f"{name}.csv", [pd.DataFrame(records).astype(numbers)]
    if audits := {point.point: point.audit for point in analysis.points if point.audit}:
        for level in ("clients", "records"):
            parts = {point: getattr(audit, level) for point, audit in audits.items()}
            yield f"audit-{level}.csv", [pd.concat(parts, names=["point"]).reset_index(0)]


def _curves(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for point in analysis.points:
        cells = point.heading() | {"label": point.label, "loss": point.loss}
        for round_, risk in point.risk_by_round.items():
            yield from _rows(
                cells | {"round": round_}, {"risk": risk, "gap": point.by_round[round_]}
            )


def _comparisons(analysis: Analysis) -> Iterator[dict[str, Any]]:
    for comparison in analysis.comparisons:
        point, baseline = analysis.points[comparison.point], analysis.points[comparison.baseline]
        cells = {
            "point": comparison.point,
            "baseline": comparison.baseline,
            "label": point.label,
            "baseline_label": baseline.label,
            "changes": json.dumps(comparison.changes, ensure_ascii=False),
            "runs": comparison.runs,
            "loss": point.loss,
        }
        scopes = prefixed("beyond_pool_", comparison.beyond_pool or {})
        scopes |= prefixed("these_sites_", comparison.these_sites or {})
        yield from _rows(cells, {"risk": comparison.risk, "gap": comparison.gap} | scopes)


def _rows(cells: dict[str, Any], quantities: Mapping[str, Estimates]) -> Iterator[dict[str, Any]]:
    for quantity, estimates in quantities.items():
        for name, estimate in estimates.items():
            yield cells | {"quantity": quantity, "name": name} | asdict(estimate)


def write_csv(parts: Frames, file: BinaryIO) -> None:
    for part, frame in enumerate(parts):
        text = frame.select_dtypes(exclude=["number", "bool"])
        safe = frame.assign(**{str(name): text[name].map(_inert) for name in text})
        safe.to_csv(file, header=part == 0, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell
