"""What can be asked of a ledger or of arrays."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from numpy.typing import ArrayLike

from fedcmi_flwr.analysis.layout import NAMES
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.disk import read_npz
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, PointEntry, Role
from fedcmi_flwr.ledger.outputs import write_arrays
from fedcmi_flwr.results.arrays import from_arrays, pool_arrays
from fedcmi_flwr.results.comparisons import compare
from fedcmi_flwr.results.leakage import with_audit
from fedcmi_flwr.results.learning import with_direction_checked
from fedcmi_flwr.results.measure import measure
from fedcmi_flwr.results.notes import note
from fedcmi_flwr.results.objects import Analysis, PointResult
from fedcmi_flwr.results.risks import risks_of, site_risks
from fedcmi_flwr.results.selection import Selection, select
from fedcmi_flwr.results.stopping import stopping_of
from fedcmi_flwr.results.summary import summarize
from fedcmi_flwr.results.tuning import with_tuning
from fedcmi_flwr.results.validation import validation
from fedcmi_flwr.study.display_names import Names

UNLEARNED = {"not-learned", "memorized"}
File = str | os.PathLike[str]


def analyze(
    source: File | Mapping[str, ArrayLike],
    *,
    estimator: str = "pooled",
    loss: str | None = None,
    round: int | None = None,
    failure: float = 0.05,
) -> Analysis:
    """Analyze a ledger, an .npz file or its arrays. `fedcmi_flwr.analyze` has the arguments."""
    if estimator not in ("pooled", "paper"):
        raise InputError(f'the estimator is "pooled" or "paper", not {estimator!r}')
    if not 0 < failure < 1:
        raise InputError(f"failure must lie between 0 and 1, not {failure}")
    if isinstance(source, Mapping):
        arrays, origin = source, "the arrays"
    elif Path(source).is_dir():
        analyze_by = partial(_analyze_ledger, ledger := Ledger(source), estimator, round, failure)
        analysis = analyze_by(loss)
        if loss is None:
            in_measures = validation(analysis, ledger, partial(analyze_by, brief=True))
            return replace(analysis, validation=in_measures)
        return analysis
    elif Path(source).exists():
        (arrays, _), origin = read_npz(Path(source), NAMES), str(source)
    else:
        raise InputError(f"{source} does not exist. Give a ledger's folder or an .npz file.")
    if loss is not None or round is not None:
        raise InputError(f"{origin}: there is one loss at one round, so neither can be chosen")
    point = measure(from_arrays(arrays, origin), estimator, failure)
    return summarize(Analysis(estimator, [point]))


def _analyze_ledger(
    ledger: Ledger,
    estimator: str,
    round_: int | None,
    failure: float,
    loss: str | None,
    *,
    brief: bool = False,
) -> Analysis:
    entries, points = ledger.manifest.points, []
    settings = [entry.settings for entry in entries]
    names = Names.of(ledger.manifest.names, settings)
    given_names = names.of_points(settings, ledger.manifest.panels)
    functions = {dig(entry.study, "model.losses") for entry in entries}
    for index, (entry, name) in enumerate(zip(entries, given_names, strict=True)):
        selection = with_direction_checked(select(ledger, index, loss, round_), ledger)
        result = with_tuning(measure(selection, estimator, failure, brief=brief), entry)
        result = _with_stopping(result, entry, selection)
        if result.codes & UNLEARNED and result.details.has_predictions and entry.facts.classes:
            result = _judged_by_auc(result, select(ledger, index, "auc", round_))
        is_audit = entry.facts.design.audit and selection.role == Role.UNSEEN
        if is_audit and selection.runs and selection.has_records:
            # The training loss is continuous, so it exposes far more than 0-1 loss does.
            audited = loss if loss and selection.is_mean else entry.facts.training_loss
            result = with_audit(result, select(ledger, index, audited, round_))
        if len(functions) > 1:
            result = result.with_note(note("different-losses"))
        points.append(
            replace(
                result,
                point=index,
                settings=entry.settings,
                name=name,
                label=name or (names.describe(entry.settings) if entry.settings else result.label),
                loss=loss or result.loss,
            )
        )
    comparisons = [] if brief else list(compare(ledger, points))
    baseline = dig(entries[0].study, "compare.baseline")
    return summarize(Analysis(estimator, points, comparisons, ledger.path, names, baseline))


def _judged_by_auc(result: PointResult, auc: Selection) -> PointResult:
    """Drop the note that nothing was learned, if the model ranks held-out records above chance."""
    if not auc.runs or ((site_risks(auc) or risks_of(auc)).risk["val"].low or 0) <= 0.5:
        return result
    return replace(result, notes=[each for each in result.notes if each.code not in UNLEARNED])


def _with_stopping(result: PointResult, entry: PointEntry, selection: Selection) -> PointResult:
    """Add why `design.margin` stopped, if the point has one."""
    if not (stopping := stopping_of(entry)):
        return result
    if not selection.runs:  # how wide the intervals were is as doubtful as the gaps
        return replace(result, stopping=replace(stopping, reach=None))
    text, last = stopping.text, selection.runs[0].rounds[-1]
    if (selection.loss, selection.round) != (next(iter(entry.facts.losses)), last):
        text += " The margin is for the default loss, at the last round."
    code = "margin-met" if stopping.is_met else "margin-missed"
    return replace(result, stopping=stopping).with_note(note(code, text=text))


def with_paper_estimator(analysis: Analysis) -> list[Analysis]:
    """Return a pooled analysis, and beside it the paper's where the design repeats its draws."""
    if not analysis.ledger or analysis.estimator == "paper":
        return [analysis]
    if not any(entry.facts.design.repeats for entry in Ledger(analysis.ledger).manifest.points):
        return [analysis]
    # Points that sweep the data may differ in their default loss, and then none was chosen.
    losses, rounds = {p.loss for p in analysis.points}, {p.round for p in analysis.points}
    loss = losses.pop() if len(losses) == 1 else None
    round_ = rounds.pop() if len(rounds) == 1 else None
    return [analysis, analyze(analysis.ledger, estimator="paper", loss=loss, round=round_)]


def divergence(analysis: Analysis) -> str:
    """Return why the study counts as failed, or nothing if all its training held together."""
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
        choices = "".join(f"\n  {index}: {label}" for index, label in enumerate(labels))
        raise InputError(f"choose one of the points of {opened.path} with --point:{choices}")
    selection = select(opened, point, loss, round)
    if not selection.facts.design.supersample:
        kind = selection.study["design"]["kind"]
        raise InputError(f"{opened.path} has design `{kind}`, so it has no supersample to export")
    if not selection.has_supersample:
        why = "train.alone scores no unseen client" if selection.is_mean else f"{loss} has none"
        raise InputError(f"an export needs a loss for every record of the supersample, and {why}")
    if not selection.has_records:
        raise InputError(f"an export needs each record's loss, and {opened.path} holds only sums")
    if selection.diverged or selection.invalid:
        reason = selection.invalid or "its training diverged"
        raise InputError(f"point {point} of {opened.path} has no losses to export: {reason}")
    if selection.sign < 0:
        raise InputError(f"in an export lower is better, and {selection.loss} is a score")
    if not selection.runs:
        raise InputError(f"point {point} of {opened.path} has no finished run to export")
    write_arrays(Path(file), vars(selection.supersample()) | pool_arrays(selection), "an export")
    return Path(file)
