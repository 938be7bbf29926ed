"""One point's runs to its results."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.beyond import MIN_CLIENTS
from fedcmi_flwr.analysis.gaps import LEVELS, RiskSource, risk_and_gap
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results import caveats, claims, clients, leakage
from fedcmi_flwr.results.findings import Reported
from fedcmi_flwr.results.learning import learning_note, trivial_risks
from fedcmi_flwr.results.objects import Details, Group, PointResult
from fedcmi_flwr.results.risks import beyond_pool, random_effects, risks_of, site_risks
from fedcmi_flwr.results.selection import SHARED, Selection
from fedcmi_flwr.study.display_names import Names


def measure(
    selection: Selection, estimator: str = "pooled", failure: float = 0.05, *, brief: bool = False
) -> PointResult:
    """Return a point's results, as of a study with only that point.

    A `brief` one has nothing on the course of the training.
    """
    runs, study, facts = selection.runs, selection.study, selection.facts
    risks, sites, is_even = risks_of(selection), site_risks(selection), facts.design.supersample
    equal = risks if is_even else risks_of(selection, weighted=False)
    beyond = beyond_pool(selection, equal) if facts.pool else None
    draws = len(set(selection.unit))

    # Blocks differ only in their folds, so there the estimates to read are over sites or records.
    source: RiskSource
    has_detail = selection.has_records or selection.has_site_sums
    if sites and beyond and beyond.clients >= MIN_CLIENTS and not has_detail:
        scope, source, units = "beyond_pool", beyond, beyond.clients
    elif sites:
        scope, source, units = "these_sites", sites, int(sites.weight.sum())
    else:
        scope, source, units = "pool" if facts.pool else "new_clients", risks, draws

    trivial_risk, trivial_by_client = trivial_risks(selection)
    cmi, cmi_notes = leakage.information(selection, estimator)
    certificate, tail, certificate_notes = claims.certificates(selection, failure)
    privacy, privacy_notes = claims.privacy(selection)
    by_round = {
        round_: risks if round_ == selection.round else risks_of(replace(selection, round=round_))
        for round_ in (
            runs[0].rounds.tolist() if runs and selection.is_ledger and not brief else []
        )
    }
    shared = None
    if selection.scored != "shared" and selection.is_stored:  # the shared model has no scores
        shared = risk_and_gap(risks_of(replace(selection, loss=SHARED + selection.loss)))
    sizes = {"K": int((selection.sums.records[:1, :, Role.VAL] > 0).sum()) or None, "n": None}
    if is_even:
        sizes = {"K": study["population"]["clients"], "n": dig(study, "population.samples")}
    training = "pooled" if dig(study, "train.centralized") else "federated"
    notes = list(caveats.run_notes(selection))
    if runs:
        notes += filter(None, [None if brief else learning_note(selection, risks)])
        notes += caveats.design_notes(selection, risks)
        notes += caveats.pool_notes(selection, beyond)
        notes += caveats.metric_notes(selection)
        notes += [*cmi_notes, *privacy_notes, *certificate_notes]
    return PointResult(
        point=0,
        settings={},
        label=Names().describe(sizes),
        design=dig(study, "design.kind"),
        training="alone" if facts.alone else training,
        pool_size=len(facts.pool) if facts.pool else None,
        too_small=len(facts.left_out),
        clients=sizes["K"],
        samples=sizes["n"],
        runs=len(runs),
        draws=draws,
        diverged=len(selection.diverged),
        loss=selection.loss,
        loss_name=selection.metric.name,
        best=selection.metric.best,
        round=selection.round if selection.is_ledger else None,
        scored=selection.scored,
        risk=risks.risk,
        gap=risks.gap,
        gap_difference=risks.gap_difference,
        information={level: cmi.terms[level].get("mi_single", Estimate()) for level in LEVELS},
        gap_bound=cmi.gap_bound,
        terms=cmi.terms,
        constants=leakage.constants(selection, risks.risk["train"], cmi),
        bias=cmi.bias,
        unweighted=None if is_even else risk_and_gap(equal),
        shared=shared,
        percentiles=clients.percentiles(selection, risks),
        by_round={round_: each.gap for round_, each in by_round.items()},
        risk_by_round={round_: each.risk for round_, each in by_round.items()},
        certificate=certificate,
        privacy=privacy,
        notes=notes,
        reported=Reported(scope, source.risk, source.gap, source.gap_difference),
        beyond_pool=beyond,
        these_sites=risk_and_gap(sites) if sites else None,
        random_effects=random_effects(selection),
        groups=list(_groups(selection)),
        trivial=trivial_risk,
        worst_tenth=clients.worst_tenth(selection),
        tail_certificate=tail,
        details=Details(
            risks=risks,
            site_risks=sites,
            dof=units - 1,
            units=dict(zip((run.index for run in runs), selection.unit.tolist(), strict=True)),
            clients=clients.client_table(selection),
            pool=facts.pool,
            by_client=selection.sums.of_pool(len(facts.pool or ())) if facts.pool else None,
            trivial_by_client=trivial_by_client,
            has_predictions=bool(runs) and facts.scores and has_detail,
        ),
    )


def _groups(selection: Selection) -> Iterator[Group]:
    for column, value, part in selection.groups():
        if sites := site_risks(part):
            yield Group(column, value, int(sites.weight.sum()), sites.risk, sites.gap)
        elif part.runs:
            risks, rows = risks_of(part), [run.table.record for run in part.runs]
            if part.facts.pool:  # a real node numbers its own rows
                rows = [run.table.names for run in part.runs]
            yield Group(column, value, len(np.unique(np.concatenate(rows))), risks.risk, risks.gap)
