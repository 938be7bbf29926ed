"""Results that show themselves in a notebook: the answer and the tables, without figures."""

from collections.abc import Mapping
from dataclasses import replace

from numpy.typing import ArrayLike

from fedcmi_flwr import results
from fedcmi_flwr.report.formatting import notes_of
from fedcmi_flwr.report.page import fill
from fedcmi_flwr.report.tables import Tables, audit_tables, subject
from fedcmi_flwr.report.validation import opening, validation_tables, warnings_of
from fedcmi_flwr.results import Analysis, PointResult
from fedcmi_flwr.results.summary import summarize
from fedcmi_flwr.results.verbs import File


class NotebookAnalysis(Analysis):
    def _repr_html_(self) -> str:
        return _to_html(self)


class NotebookPoint(PointResult):
    def _repr_html_(self) -> str:
        estimator = "paper" if self.bias else "pooled"
        return _to_html(summarize(Analysis(estimator, [replace(self, point=0)])))


def analyze(
    source: File | Mapping[str, ArrayLike],
    *,
    estimator: str = "pooled",
    loss: str | None = None,
    round: int | None = None,
    failure: float = 0.05,
) -> Analysis:
    """Compute risks, gaps, information and bounds, with 95% intervals.

    Args:
        source: A ledger, an .npz file, or a mapping of its arrays: loss[R, K, 2, n, 2], V[R, K],
            U[R, K, 2, n] and, if runs share draws, draw[R].
        estimator: "pooled", or "paper" for reproduction.
        loss: One of a ledger's losses or metrics. The default is its first loss.
        round: One of a ledger's evaluated rounds. The default is the last.
        failure: The probability that a certificate may be wrong.

    >>> loss = [[[[[0, 0]], [[1, 1]]]]]  # the model fails on the client that V leaves out
    >>> analyze({"loss": loss, "V": [[0]], "U": [[[[0], [0]]]]}).points[0].gap["total"].value
    1.0
    """
    analysis = results.analyze(source, estimator=estimator, loss=loss, round=round, failure=failure)
    points: list[PointResult] = [NotebookPoint(**vars(point)) for point in analysis.points]
    return replace(NotebookAnalysis(**vars(analysis)), points=points)


def _to_html(analysis: Analysis) -> str:
    tables = Tables(analysis)
    first, more = list(tables.main()), list(tables.other_gaps())
    leading = list(tables.sites(analysis.leading_sites, most=10)) if analysis.leading_sites else []
    if len(analysis.points) == 1 and (audit := analysis.points[0].audit):
        leading += audit_tables(audit, top=5)
    if analysis.validation:
        leading = [*validation_tables(analysis.validation, most=10), *leading]
    if leading:
        first, more = leading[:1], [*leading[1:], *first, *more]
    return fill(
        "notebook",
        subject=subject(analysis),
        answer=opening(analysis),
        warnings=warnings_of(analysis),
        notes=notes_of(analysis, warnings=False),
        main_tables=first,
        more_tables=[*more, *tables.comparisons()],
        bound_tables=[*tables.bounds(every=True), *tables.guarantees()],
    )
