"""What can be asked of a ledger or of arrays."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from fedcmi_flwr.analysis.layout import NAMES
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.npz import read_npz
from fedcmi_flwr.ledger import Ledger, Manifest
from fedcmi_flwr.ledger.manifest import FORMAT
from fedcmi_flwr.ledger.outputs import write_arrays
from fedcmi_flwr.results.arrays import from_arrays, pool_arrays
from fedcmi_flwr.results.audit import with_audit
from fedcmi_flwr.results.comparisons import compare
from fedcmi_flwr.results.learning import evidence_of_score
from fedcmi_flwr.results.measure import measure, with_stopping
from fedcmi_flwr.results.objects import Analysis, Note, PointResult
from fedcmi_flwr.results.selection import Selection, select
from fedcmi_flwr.study.directions import undeclared_scores
from fedcmi_flwr.study.names import Names

File = str | os.PathLike[str]
OTHER_LOSSES = Note(
    "different-losses",
    "The points differ in model.losses. Their numbers compare only if a loss of one name measures "
    "the same thing in all.",
    warning=True,
)


def analyze(
    source: File | Mapping[str, ArrayLike],
    *,
    estimator: str = "pooled",
    loss: str | None = None,
    round: int | None = None,
    failure: float = 0.05,
) -> Analysis:
    """Risks, gaps, information and bounds, with 95% intervals.

    `source` is a ledger, an .npz file, or a mapping of its arrays: loss[R, K, 2, n, 2], V[R, K],
    U[R, K, 2, n] and, if runs share draws, draw[R]. `estimator` is "pooled" or "paper". `loss`
    and `round` choose among what a ledger stores: by default its first loss, at the last round.
    `failure` is the chance that a certificate may be wrong.

    >>> loss = np.zeros((1, 1, 2, 1, 2))
    >>> loss[0, 0, 1] = 1  # the model fails on the client that V leaves out
    >>> analyze({"loss": loss, "V": [[0]], "U": [[[[0], [0]]]]}).points[0].gap["total"].value
    1.0
    """
    if estimator not in ("pooled", "paper"):
        raise InputError(f'the estimator is "pooled" or "paper", not {estimator!r}')
    if not 0 < failure < 1:
        raise InputError(f"failure must lie between 0 and 1, not {failure}")
    if isinstance(source, Mapping):
        arrays, origin = source, "the arrays"
    elif Path(source).is_dir():
        return _analyze_ledger(Ledger(source), estimator, loss, round, failure)
    elif Path(source).exists():
        (arrays, _), origin = read_npz(Path(source), NAMES), str(source)
    else:
        raise InputError(f"{source} does not exist. Give a ledger's folder or an .npz file.")
    if loss is not None or round is not None:
        raise InputError(f"{origin}: there is one loss at one round, so neither can be chosen")
    return Analysis(estimator, [measure(from_arrays(arrays, origin), estimator, failure)])


def _analyze_ledger(
    ledger: Ledger, estimator: str, loss: str | None, round_: int | None, failure: float
) -> Analysis:
    entries, points = ledger.manifest.points, []
    for at, entry in enumerate(entries):
        selection = _with_direction_checked(select(ledger, at, loss, round_), ledger)
        result = with_stopping(measure(selection, estimator, failure), entry)
        if entry.facts.design.audit and selection.runs and not entry.facts.alone:
            # The training loss is graded, so it exposes far more than 0-1 loss does.
            graded = select(ledger, at, loss or entry.facts.training_loss, round_)
            if not graded.is_mean:
                graded = select(ledger, at, entry.facts.training_loss, round_)
            result = with_audit(result, graded)
        points.append(replace(result, point=at, settings=entry.settings, loss=loss or result.loss))
    functions = {entry.study["model"].get("losses") for entry in entries}
    if len(functions) > 1:
        points = [replace(point, notes=[*point.notes, OTHER_LOSSES]) for point in points]
    points = _named(points, ledger.manifest)
    return Analysis(estimator, points, list(compare(ledger, points)), ledger.path)


def _with_direction_checked(selection: Selection, ledger: Ledger) -> Selection:
    """Refuse a loss that behaves as a score. An older ledger cannot declare one, so it is null."""
    if not (evidence := evidence_of_score(selection)):
        return selection
    name = selection.loss.removeprefix(selection.prefix)
    if ledger.manifest.format == FORMAT:
        raise undeclared_scores([name], evidence)
    reason = f"`{name}` {evidence}, and evaluate.higher_is_better does not name it"
    return replace(selection, runs=[], invalid=reason)


def _named(points: list[PointResult], manifest: Manifest) -> list[PointResult]:
    settings = [point.settings for point in points]
    names = Names.of(manifest.names, settings)
    return [
        replace(point, _names=names, _name=name)
        for point, name in zip(points, names.of_points(settings, manifest.panels), strict=True)
    ]


def divergence(analysis: Analysis) -> str:
    """Why the study counts as failed, or nothing if all its training held together."""
    failed = [point for point in analysis.points if point.diverged]
    if not failed:
        return ""
    lines = (f"At {point.label}: {point.notes[0].text}" for point in failed)  # its gravest note
    is_partial = any(point.runs for point in analysis.points)
    others = f" The other points are in {analysis.ledger}." if is_partial else ""
    return "\n".join([f"training diverged.{others}", *lines])


def export(
    ledger: File,
    file: File,
    *,
    point: int | None = None,
    loss: str | None = None,
    round: int | None = None,
) -> Path:
    """Write one point's loss, V, U and draw to an .npz file, which `analyze` reads back.

    A ledger of several points needs `point`, counted from 0.
    """
    opened = Ledger(ledger)
    entries = opened.manifest.points
    if point is None and len(entries) == 1:
        point = 0
    if point is None or not 0 <= point < len(entries):
        settings = [entry.settings for entry in entries]
        labels = map(Names.of(opened.manifest.names, settings).describe, settings)
        choices = "".join(f"\n  {at}: {label}" for at, label in enumerate(labels))
        raise InputError(f"choose one of the points of {opened.path} with --point:{choices}")
    selection = select(opened, point, loss, round)
    if not selection.facts.design.supersample:
        kind = selection.study["design"]["kind"]
        raise InputError(f"{opened.path} has design `{kind}`, so it has no supersample to export")
    if not selection.has_supersample:
        why = "train.alone scores no unseen client" if selection.is_mean else f"{loss} has none"
        raise InputError(f"an export needs a loss for every record of the supersample, and {why}")
    if selection.diverged or selection.invalid:
        reason = selection.invalid or "its training diverged"
        raise InputError(f"point {point} of {opened.path} has no losses to export: {reason}")
    if selection.best == "highest":
        raise InputError(f"in an export lower is better, and {selection.loss} is a score")
    if not selection.runs:
        raise InputError(f"point {point} of {opened.path} has no finished run to export")
    write_arrays(Path(file), vars(selection.supersample()) | pool_arrays(selection), "an export")
    return Path(file)
