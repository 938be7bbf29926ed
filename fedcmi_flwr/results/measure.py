"""One point's runs to its results."""

from dataclasses import replace

from fedcmi_flwr.analysis import gaps
from fedcmi_flwr.analysis.beyond import MIN_CLIENTS
from fedcmi_flwr.analysis.bounds import fast, fast_constants
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.paper import has_repeats, paper
from fedcmi_flwr.analysis.pooled import LEVELS, Cmi, is_graded, pooled
from fedcmi_flwr.analysis.records import SiteRisks
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import PointEntry, Role
from fedcmi_flwr.results import caveats, claims, clients
from fedcmi_flwr.results.beyond import beyond_pool
from fedcmi_flwr.results.findings import Estimates, Reported
from fedcmi_flwr.results.learning import learning_note, trivial_risks
from fedcmi_flwr.results.objects import BeyondPool, Details, Note, PointResult
from fedcmi_flwr.results.records import site_risks
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import SHARED, Selection
from fedcmi_flwr.results.stopping import stopping_of
from fedcmi_flwr.results.worst import worst_tenth
from fedcmi_flwr.study.display_names import Names

RESTATED = Note(
    "bounds-restate-gap",
    "On 0-1 loss the pooled bounds are functions of the measured losses. They restate the "
    "measured gap, and neither predict nor confirm it.",
)
CONTINUOUS = Note(
    "continuous-loss",
    "This loss has many values, so sampling noise inflates the information and the bounds, the "
    "more so the smaller the gap. The lower ends of their intervals allow for that. The chi2 and "
    "moment bounds have no interval, since a few rare losses may decide them.",
)
NO_SUPERSAMPLE = Note(
    "no-supersample",
    "This design has no CMI terms or bounds: they need a supersample, which "
    'design.kind = "fresh" or "mirror" gives.',
)
PAPER_ESTIMATOR = Note(
    "paper-estimator",
    "The `paper` estimator is for reproduction. It has few runs for each term, so it counts "
    "sampling noise as information, and has no intervals.",
)
NO_REPEATS = Note(
    "paper-without-repeats",
    "No client trains repeatedly on one draw here, so the `paper` estimator's out-of-sample term "
    "is 0 whatever the losses. Its formulas then bound nothing. Use the pooled estimator, or "
    'design.kind = "paper".',
    warning=True,
)


def measure(selection: Selection, estimator: str = "pooled", failure: float = 0.05) -> PointResult:
    """Return a point's results, as of a study with only that point."""
    runs, study, facts = selection.runs, selection.study, selection.facts
    means, is_even = ClientMeans.of(selection), facts.design.supersample
    risks, sites = risks_of(selection, means), site_risks(selection)
    equal = risks if is_even else risks_of(selection, means, weighted=False)
    by_client = means.of_pool(len(facts.pool)) if facts.pool else None
    beyond = None if by_client is None else beyond_pool(selection, by_client, equal)
    reported, freedom = _reported(selection, risks, sites, beyond)
    trivial_risk, trivial_by_client = trivial_risks(selection)
    cmi, cmi_notes = _cmi(selection, estimator)
    information = {level: cmi.terms[level].get("mi_single", Estimate()) for level in LEVELS}
    certificate, tail, certificate_notes = claims.certificates(selection, failure)
    privacy, privacy_notes = claims.privacy(selection)
    rounds = runs[0].rounds.tolist() if runs and selection.is_ledger else []
    by_round = {
        round_: risks if round_ == selection.round else risks_of(replace(selection, round=round_))
        for round_ in rounds
    }
    shared = None
    if selection.scored != "shared" and not selection.metric:  # the shared model has no scores
        shared = _risk_and_gap(risks_of(replace(selection, loss=SHARED + selection.loss)))
    sizes = {"K": int((means.records[:1, :, Role.TRAIN] > 0).sum()) or None, "n": None}
    if is_even:
        sizes = {"K": study["population"]["clients"], "n": study["population"]["samples"]}
    training = "pooled" if dig(study, "train.centralized") else "federated"
    notes = list(caveats.run_notes(selection))
    if runs:
        if learning := learning_note(selection, risks):
            notes.append(learning)
        notes += caveats.design_notes(selection, means, risks)
        notes += caveats.pool_notes(selection, beyond)
        notes += caveats.metric_notes(selection, means)
        notes += [*cmi_notes, *privacy_notes, *certificate_notes]
    return PointResult(
        point=0,
        settings={},
        label=Names().describe(sizes),
        design=study["design"]["kind"] if selection.is_ledger else None,
        training="alone" if facts.alone else training,
        pool_size=len(facts.pool) if facts.pool else None,
        clients=sizes["K"],
        samples=sizes["n"],
        runs=len(runs),
        draws=len(set(selection.unit)),
        diverged=len(selection.diverged),
        loss=selection.loss,
        loss_name=selection.loss_name,
        best=selection.best,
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
        unweighted=None if is_even else _risk_and_gap(equal),
        shared=shared,
        percentiles=clients.percentiles(means, selection),
        by_round={round_: each.gap for round_, each in by_round.items()},
        risk_by_round={round_: each.risk for round_, each in by_round.items()},
        certificate=certificate,
        privacy=privacy,
        notes=notes,
        reported=reported,
        beyond_pool=beyond,
        these_sites=_risk_and_gap(sites) if sites else None,
        trivial=trivial_risk,
        worst_tenth=worst_tenth(selection, means),
        tail_certificate=tail,
        details=Details(
            risks=risks,
            site_risks=sites,
            freedom=freedom,
            units=dict(zip((run.index for run in runs), selection.unit.tolist(), strict=True)),
            clients=clients.client_table(means, selection),
            pool=facts.pool,
            by_client=by_client,
            trivial_by_client=trivial_by_client,
        ),
    )


def with_stopping(result: PointResult, entry: PointEntry, selection: Selection) -> PointResult:
    """Add why `design.margin` stopped, if the point has one."""
    if not (stopping := stopping_of(entry)):
        return result
    if not selection.runs:  # how wide the intervals were is as doubtful as the gaps
        return replace(result, stopping=replace(stopping, reach=None))
    text = stopping.text
    if not selection.is_default:
        text += " The margin is for the default loss, at the last round."
    note = Note("margin-met" if stopping.is_met else "margin-missed", text, not stopping.is_met)
    return replace(result, stopping=stopping, notes=[*result.notes, note])


def _reported(
    selection: Selection, risks: gaps.Risks, sites: SiteRisks | None, beyond: BeyondPool | None
) -> tuple[Reported, int]:
    """Return the estimates to read first, and their degrees of freedom.

    Blocks differ only in their folds, so intervals over them are not the ones to read.
    """
    source: gaps.Risks | SiteRisks | BeyondPool
    if sites and beyond and beyond.clients >= MIN_CLIENTS:
        scope, source, units = "beyond_pool", beyond, beyond.clients
    elif sites:
        scope, source, units = "these_sites", sites, int(sites.weight.sum())
    else:
        scope = "pool" if selection.facts.pool else "new_clients"
        source, units = risks, len(set(selection.unit))
    return Reported(scope, source.risk, source.gap, source.gap_difference), units - 1


def _risk_and_gap(risks: gaps.Risks | SiteRisks) -> dict[str, Estimates]:
    return {"risk": risks.risk, "gap": risks.gap}


def _cmi(selection: Selection, estimator: str) -> tuple[Cmi, list[Note]]:
    """Return the information terms and the bounds, with the notes on them."""
    if not selection.facts.design.supersample:
        return Cmi.from_estimates({}), [NO_SUPERSAMPLE]
    if not (selection.runs and selection.has_supersample and selection.has_fair_bits):
        return Cmi.from_estimates({}), []  # other notes say why

    sample = selection.supersample()
    selected = gaps.select(sample.loss, sample.V, sample.U)
    loss_range, notes = selection.loss_range, []
    if reason := claims.unbounded(selection, sample.loss):
        loss_range = None
        text = (
            f"The sqrt, fast, js and kl bounds are left out: {reason}. The pooled estimator's chi2 "
            "and moment bounds need no range."
        )
        notes.append(Note("unbounded-loss", text))
    if selection.best == "highest":
        # The bounds are on a rise in the loss, so a score is mirrored within its range.
        selected = sum(loss_range or ()) - selected
    if estimator == "paper":
        notes.append(PAPER_ESTIMATOR if has_repeats(sample.V, sample.draw) else NO_REPEATS)
        return paper(selected, sample.V, sample.U, sample.draw, loss_range), notes
    notes.append(CONTINUOUS if is_graded(selected) else RESTATED)
    return pooled(selected, selection.unit, loss_range), notes


def _constants(
    selection: Selection, risk: Estimates, information: Estimates, bound: Estimate
) -> dict[str, dict[str, float] | None]:
    """Return Theorem 5.1's constants for the `fast` bound, with the loss scaled to [0, 1]."""
    if bound.value is None or selection.loss_range is None:
        return dict.fromkeys(LEVELS)
    low, high = selection.loss_range
    part, out = (information[level].value or 0.0 for level in LEVELS)
    train = ((risk["train"].value or 0.0) - low) / (high - low)
    if selection.best == "highest":
        train = 1 - train
    pairs = fast_constants(float(fast(train, out)), part), fast_constants(train, out)
    return {
        level: {"multiplier": pair[0], "divisor": pair[1]} if pair else None
        for level, pair in zip(LEVELS, pairs, strict=True)
    }
