"""One point's runs to its results."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import gaps
from fedcmi_flwr.analysis.bounds import fast, fast_constants
from fedcmi_flwr.analysis.heaviness import is_heavy
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.paper import has_repeats, paper
from fedcmi_flwr.analysis.pooled import LEVELS, Cmi, has_heavy_tail, is_graded, pooled
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import PointEntry, Role
from fedcmi_flwr.results import claims, clients
from fedcmi_flwr.results.beyond import beyond_pool
from fedcmi_flwr.results.caveats import caveats, runs_backwards
from fedcmi_flwr.results.learning import learned_nothing, learning_notes
from fedcmi_flwr.results.objects import Estimates, Note, PointResult
from fedcmi_flwr.results.risks import ClientMeans, risks_of, run_risks
from fedcmi_flwr.results.selection import SHARED, Selection
from fedcmi_flwr.results.stopping import stopping_of
from fedcmi_flwr.results.trivial import trivial
from fedcmi_flwr.results.worst import worst_tenth

RESTATED = Note(
    "On 0-1 loss the pooled bounds are functions of the measured losses. They restate the "
    "measured gap, and neither predict nor confirm it."
)
GRADED = Note(
    "This loss has many values, so chance inflates the information and the bounds, the more so "
    "the smaller the gap. The lower ends of their intervals allow for that."
)
HEAVY_TAIL = (
    "This loss has a heavy tail: the runs may have missed rare, huge losses. So intervals may hold "
    "far less often than 95%{}. More runs or a bounded loss help."
)
NO_SECOND_MOMENT = ", and chi2 and moment have none"
NO_SUPERSAMPLE = Note(
    "This design has no CMI terms or bounds: they need a supersample, which "
    'design.kind = "fresh" or "mirror" gives.'
)
BIASED = Note(
    "The `paper` estimator is for reproduction. It has few runs for each term, so it counts "
    "chance as information, and its intervals leave that bias out."
)
NO_REPEATS = Note(
    "The `paper` estimator needs a client to train repeatedly on one draw, and none does here. "
    "Its out-of-sample information is 0 whatever the losses, so its bounds are not valid. Use the "
    'pooled estimator, or design.kind = "paper".',
    warning=True,
)


def measure(selection: Selection, estimator: str = "pooled", failure: float = 0.05) -> PointResult:
    """The results, as of a study with that one point."""
    runs, study, even = selection.runs, selection.study, selection.facts.design.supersample
    means, pool = ClientMeans.of(selection), selection.facts.pool
    risks = risks_of(selection, means)
    equal = risks if even else risks_of(selection, means, weighted=False)
    by_client = means.of_pool(len(pool)) if pool else None
    wider = None if by_client is None else beyond_pool(selection, by_client, equal.risk)
    guessing, guessing_by_client = trivial(selection)
    cmi, cmi_notes = _cmi(selection, estimator)
    heavy = cmi.heavy_tail or _is_heavy(selection)
    information = {level: cmi.terms[level].get("mi_single", Estimate()) for level in LEVELS}
    certificate, tail, certificate_notes = claims.certificates(selection, failure)
    doubt, learning = _doubt(selection, risks)
    privacy, privacy_notes = claims.privacy(selection)
    rounds = runs[0].rounds.tolist() if runs and selection.is_ledger else []
    by_round = {
        at: risks if at == selection.round else risks_of(replace(selection, round=at))
        for at in rounds
    }
    taking_part = int((means.records[:1, :, Role.TRAIN] > 0).sum()) or None
    twin = replace(selection, loss=SHARED + selection.loss)
    has_twin = selection.scored != "shared" and not selection.metric  # it has no scores
    pooled_twin = dig(study, "train.centralized")
    by_run = pd.DataFrame(run_risks(selection), [run.index for run in runs], gaps.RISKS)
    return PointResult(
        point=0,
        settings={},
        design=study["design"]["kind"] if selection.is_ledger else None,
        clients=study["population"]["clients"] if even else taking_part,
        samples=study["population"]["samples"] if even else None,
        runs=len(runs),
        draws=len(set(selection.unit)),
        diverged=len(selection.diverged),
        loss=selection.loss,
        round=selection.round if selection.is_ledger else None,
        scored=selection.scored,
        risk=risks.risk,
        gap=risks.gap,
        gap_difference=risks.gap_difference,
        information=information,
        gap_bound=cmi.gap_bound,
        terms=cmi.terms,
        constants=_constants(selection, risks.risk, information, cmi.gap_bound["fast"]),
        bias=cmi.bias,
        unweighted=None if even else _risk_and_gap(equal),
        shared=_risk_and_gap(risks_of(twin)) if has_twin else None,
        percentiles=clients.percentiles(means, selection),
        by_round={at: own.gap for at, own in by_round.items()},
        risk_by_round={at: own.risk for at, own in by_round.items()},
        certificate=certificate,
        privacy=privacy,
        notes=[
            *caveats(selection, means, risks, wider, learning),
            *cmi_notes,
            *[Note(HEAVY_TAIL.format(""), warning=True)] * (heavy and not cmi.heavy_tail),
            *privacy_notes,
            *certificate_notes,
        ],
        _loss_name=selection.loss_name,
        _risks=risks,
        _run_risks=by_run.assign(draw=selection.unit),
        _clients=clients.client_table(means, selection),
        _pool=pool,
        beyond_pool=wider,
        trivial=guessing,
        worst_tenth=worst_tenth(selection, means),
        tail_certificate=tail,
        _doubt=doubt,
        _trivial=guessing_by_client,
        _by_client=by_client,
        _way="alone" if selection.facts.alone else "pooled" if pooled_twin else "federated",
        _best=selection.best,
        _in_blocks=bool(selection.facts.design.block),
        _is_default=selection.is_default,
        _is_heavy=heavy,
    )


def with_stopping(result: PointResult, entry: PointEntry) -> PointResult:
    """The results with why `design.margin` stopped, if the point has one."""
    if not (stopping := stopping_of(entry)):
        return result
    other = " The margin is for the default loss, at the last round."
    text = stopping.text + other * (not result._is_default)
    note = Note(text, warning=not stopping.is_met)
    return replace(result, stopping=stopping, notes=[*result.notes, note])


def _doubt(selection: Selection, risks: gaps.Risks) -> tuple[str, list[Note]]:
    """Why nothing should be concluded from the gaps, if so, and the notes on the learning."""
    if notes := list(runs_backwards(selection)):
        doubt = "backwards"
    elif notes := list(learned_nothing(selection)):
        doubt = "unlearned"
    else:
        notes = list(learning_notes(selection, risks))
        doubt = "undertrained" * any(note.warning for note in notes)
    return "wrong" if selection.facts.gradients == "wrong" else doubt, notes


def _risk_and_gap(risks: gaps.Risks) -> dict[str, Estimates]:
    return {"risk": risks.risk, "gap": risks.gap}


def _cmi(selection: Selection, estimator: str) -> tuple[Cmi, list[Note]]:
    if not selection.facts.design.supersample:
        return Cmi.from_estimates({}), [NO_SUPERSAMPLE]
    if not (selection.runs and selection.has_supersample):
        return Cmi.from_estimates({}), []  # the caveats say why

    sample = selection.supersample()
    selected = gaps.select(sample.loss, sample.V, sample.U)
    loss_range, notes = selection.loss_range, []
    if reason := claims.unbounded(selection, sample.loss):
        loss_range = None
        notes.append(
            Note(
                f"The sqrt, fast, js and kl bounds are left out: {reason}. The pooled estimator's "
                "chi2 and moment bounds need no range."
            )
        )
    if estimator == "pooled":
        if ((selected == 0) | (selected == 1)).all():
            notes.append(RESTATED)
        elif is_graded(selected):
            notes.append(GRADED)
        found, lacking = pooled(selected, selection.unit, loss_range), NO_SECOND_MOMENT
    else:
        notes.append(BIASED if has_repeats(sample.V, sample.draw) else NO_REPEATS)
        found, lacking = paper(selected, sample.V, sample.U, sample.draw, loss_range), ""
        found = replace(found, heavy_tail=has_heavy_tail(selected))
    heavy = Note(HEAVY_TAIL.format(lacking), warning=not loss_range)
    return found, notes + [heavy] * found.heavy_tail


def _is_heavy(selection: Selection) -> bool:
    """Without a supersample there are no differences to judge, so the losses stand in."""
    if selection.has_supersample or selection.loss_range or not selection.is_mean:
        return False
    runs = selection.runs[:1] if selection.whole_pool else selection.runs  # one has every record
    return bool(runs) and is_heavy(np.concatenate([selection.losses(run) for run in runs]))


def _constants(
    selection: Selection, risk: Estimates, information: Estimates, bound: Estimate
) -> dict[str, dict[str, float] | None]:
    """The constants at which Theorem 5.1 gives the `fast` bound, for the loss scaled to [0, 1]."""
    if bound.value is None or selection.loss_range is None:
        return dict.fromkeys(LEVELS)
    low, high = selection.loss_range
    part, out = (information[level].value or 0.0 for level in LEVELS)
    train = ((risk["train"].value or 0.0) - low) / (high - low)
    pairs = fast_constants(float(fast(train, out)), part), fast_constants(train, out)
    return {
        level: {"multiplier": pair[0], "divisor": pair[1]} if pair else None
        for level, pair in zip(LEVELS, pairs, strict=True)
    }
