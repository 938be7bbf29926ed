"""One point's runs to its results."""

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import gaps
from fedcmi_flwr.analysis.bounds import fast, fast_constants
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.paper import has_repeats, paper
from fedcmi_flwr.analysis.pooled import LEVELS, Cmi, is_graded, pooled
from fedcmi_flwr.ledger import Role, Run
from fedcmi_flwr.results import claims, clients
from fedcmi_flwr.results.objects import Estimates, Note, PointResult
from fedcmi_flwr.results.selection import Selection


def measure(selection: Selection, estimator: str, failure: float) -> PointResult:
    runs, draw, split = selection.runs, selection.unit, selection.design == "split"
    by_round = _risks_by_round(selection)
    by_run = by_round.get(selection.round, np.empty((0, 3)))
    risk = gaps.risks(by_run, draw)
    means = clients.client_means(selection)
    cmi, cmi_notes = _cmi(selection, estimator)
    information = {level: cmi.terms[level].get("mi_single", Estimate()) for level in LEVELS}
    certificate, certificate_notes = claims.certificate(selection, failure)
    privacy, privacy_notes = claims.privacy(selection)
    unweighted = None
    if split:
        equal = clients.unweighted_risks(means)
        unweighted = {"risk": gaps.risks(equal, draw), "gap": gaps.gaps(equal, draw)}
    taking_part = int(((means.run == 0) & (means.role == Role.TRAIN)).sum()) or None
    return PointResult(
        point=selection.index,
        settings=selection.settings,
        design=selection.design,
        clients=taking_part if split else selection.population["clients"],
        samples=None if split else selection.population["samples"],
        runs=len(runs),
        draws=len(set(draw)),
        diverged=len(selection.diverged),
        loss=selection.loss,
        round=selection.round if selection.design else None,
        risk=risk,
        gap=gaps.gaps(by_run, draw),
        gap_difference=gaps.gap_difference(by_run, draw),
        information=information,
        gap_bound=cmi.gap_bound,
        terms=cmi.terms,
        constants=_constants(selection, risk, information, cmi.gap_bound["fast"]),
        bias=cmi.bias,
        unweighted=unweighted,
        percentiles=clients.percentiles(means, selection),
        by_round={at: gaps.gaps(risks, draw) for at, risks in by_round.items() if selection.design},
        certificate=certificate,
        privacy=privacy,
        notes=[*claims.caveats(selection), *cmi_notes, *privacy_notes, *certificate_notes],
        _run_risks=pd.DataFrame(by_run, [run.index for run in runs], gaps.RISKS).assign(draw=draw),
        _clients=clients.client_table(means, selection.facts.pool),
    )


def _risks_by_round(selection: Selection) -> dict[int, Floats]:
    """Every run's three risks [R, 3] at each evaluated round."""

    def risks(run: Run) -> Floats:
        weights = (run.table.role[:, None] == np.arange(len(gaps.RISKS))).astype(float)
        if selection.design == "split":
            weights *= run.table.weight[:, None]
        return run.losses[selection.loss] @ weights / weights.sum(axis=0)

    if not selection.runs:
        return {}
    stacked = np.stack([risks(run) for run in selection.runs], axis=1)
    return dict(zip(selection.runs[0].rounds.tolist(), stacked, strict=True))


def _cmi(selection: Selection, estimator: str) -> tuple[Cmi, list[Note]]:
    if selection.design == "split":
        return Cmi.from_estimates({}), [claims.NO_SUPERSAMPLE]
    if not selection.runs:
        return Cmi.from_estimates({}), []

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
            notes.append(claims.RESTATED)
        elif is_graded(selected):
            notes.append(claims.GRADED)
        return pooled(selected, selection.unit, loss_range), notes

    notes.append(claims.BIASED if has_repeats(sample.V, sample.draw) else claims.NO_REPEATS)
    return paper(selected, sample.V, sample.U, sample.draw, loss_range), notes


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
