"""What a point's losses reveal of V and U: the information, the bounds, and the audit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.audit import MIN_RUNS, audit
from fedcmi_flwr.analysis.bounds import fast, fast_constants
from fedcmi_flwr.analysis.gaps import LEVELS, losses_by_role
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, ratio
from fedcmi_flwr.analysis.paper import has_repeats, paper
from fedcmi_flwr.analysis.pooled import Cmi, of_client_means, pooled, pooled_from_tables
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.claims import claimed_epsilon
from fedcmi_flwr.results.notes import Note, note
from fedcmi_flwr.results.objects import AuditResult, Exposure, PointResult
from fedcmi_flwr.results.selection import Selection

DELTA = 1e-5  # of the limit on epsilon, where the study claims none
FINDINGS = ["flagged", "q_value", "auc", "shift", "information", "chance"]


def information(selection: Selection, estimator: str) -> tuple[Cmi, list[Note]]:
    """Return the information terms and the bounds, with the notes on them.

    Sums give the information of clients' means in V. The rest of the pooled estimator needs
    tables or records, and the paper's estimator needs records.
    """
    nothing = Cmi.from_estimates({})
    if not selection.facts.design.supersample:
        return nothing, [note("no-supersample")]
    if not (selection.runs and selection.has_supersample and selection.has_fair_bits):
        return nothing, []  # other notes say why
    reason = selection.why_unbounded
    ends = None if reason else selection.ends

    def as_losses(values: Floats) -> Floats:
        """The bounds are on a rise in the loss, so a score is mirrored within its range."""
        return values if selection.sign > 0 else sum(ends or ()) - values

    if not selection.has_records:
        if estimator == "paper":
            return nothing, [note("needs-records", results="the `paper` estimator")]
        if not (tables := _tables(selection)):
            _, val, unseen = np.moveaxis(selection.sums.loss, -1, 0)
            if np.isnan([val, unseen]).all(axis=-1).any():
                return nothing, [note("needs-tables")]
            notes = [note("client-means"), note("needs-tables")]
            return of_client_means(val, unseen, selection.unit), notes
        grid, pairs, unseen = tables
        cmi = pooled_from_tables(as_losses(grid), pairs, unseen, selection.unit, ends)
    else:
        sample = selection.supersample()
        selected = as_losses(losses_by_role(sample.loss, sample.V, sample.U))
        if estimator == "pooled":
            cmi = pooled(selected, selection.unit, ends)
        elif has_repeats(sample.V, sample.draw):
            cmi = paper(selected, sample.V, sample.U, sample.draw, ends)
        else:
            return nothing, [note("paper-without-repeats")]
    notes = [note("unbounded-loss", reason=reason)] if reason else []
    code = "continuous-loss" if cmi.is_continuous else "bounds-restate-gap"
    return cmi, [*notes, note("paper-estimator" if estimator == "paper" else code)]


def _tables(selection: Selection) -> tuple[Floats, Floats, Floats] | None:
    """Return the grid, and on it each run's distributions of (train, val) and of unseen losses.

    It is None unless every client's table is whole. One is empty if a loss lay beyond the grid.
    """
    if (counts := selection.extra("table")) is None:
        return None
    grid, has_role = (
        selection.runs[0].sums[selection.loss].extra["grid"],
        selection.sums.records > 0,
    )
    pairs_counted = selection.sums.records[..., Role.VAL :].sum(axis=-1)
    if not (
        np.allclose(counts.sum(axis=(2, 3)), pairs_counted) and has_role[..., 1:].any(axis=1).all()
    ):
        return None
    used = counts.any(axis=(0, 1, 2)) | counts.any(
        axis=(0, 1, 3)
    )  # so that 0-1 loss has two points
    grid, counts = grid[used], counts[:, :, used][..., used]
    shares = ratio(counts, counts.sum(axis=(2, 3), keepdims=True))
    pairs, unseen = (
        np.mean(shares, axis=1, where=has_role[..., role, None, None])
        for role in (Role.VAL, Role.UNSEEN)
    )
    return grid, pairs, unseen.sum(axis=1)


def constants(
    selection: Selection, train: Estimate, cmi: Cmi
) -> dict[str, dict[str, float] | None]:
    """Return Theorem 5.1's constants for the `fast` bound, with the loss scaled to [0, 1]."""
    if cmi.gap_bound["fast"].value is None or train.value is None:
        return dict.fromkeys(LEVELS)
    best, worst = selection.ends[:: selection.sign]
    part, out = (cmi.terms[level]["mi_single"].value or 0.0 for level in LEVELS)
    risk = (train.value - best) / (worst - best)
    pairs = fast_constants(float(fast(risk, out)), part), fast_constants(risk, out)
    return {
        level: {"multiplier": pair[0], "divisor": pair[1]} if pair else None
        for level, pair in zip(LEVELS, pairs, strict=True)
    }


def with_audit(result: PointResult, selection: Selection) -> PointResult:
    """Add the audit of a point's records, with the names of whom it is about."""
    if len(selection.runs) < MIN_RUNS:
        return result.with_note(note("no-audit", needed=MIN_RUNS))
    sample, table, pool = selection.supersample(), selection.runs[0].table, selection.facts.pool
    row_of_place = np.argsort(table.place)
    groups = {
        (column, value): members
        for column, codes in selection.runs[0].groups.items()
        for code, value in enumerate(selection.facts.groups[column])
        if (members := codes[row_of_place] == code).any()
    }
    delta = (selection.facts.privacy or {}).get("delta", DELTA)
    losses, subsets = selection.sign * sample.loss.astype(float), list(groups.values())
    findings = audit(losses, sample.V, sample.U, delta=delta, subsets=subsets)
    levels = {"clients": findings.clients, "records": findings.records}
    flagged = findings.records.flagged.ravel()
    seated = table.client[row_of_place].reshape(2 * sample.V.shape[1], -1)
    names = np.array([pool[client] if pool else f"seat {client}" for client in seated[:, 0]])

    clients, records = findings.clients.to_frame(), findings.records.to_frame()
    clients = clients.assign(client=names[clients.index])
    records = records.assign(
        record=table.record[row_of_place[records.index]],
        client=names[records.index // seated.shape[1]],
    )
    exposure = AuditResult(
        loss=selection.loss,
        loss_name=selection.metric.name,
        false_discovery=findings.false_discovery,
        flagged={"clients": int(clients.flagged.sum()), "records": int(records.flagged.sum())},
        attack={name: level.attack for name, level in levels.items()},
        likelihood_ratio={name: level.likelihood_ratio.rates for name, level in levels.items()},
        roc={name: level.likelihood_ratio.curve for name, level in levels.items()},
        epsilon={name: level.epsilon for name, level in levels.items()},
        claimed_epsilon=claimed_epsilon(selection),
        delta=delta,
        groups=[
            Exposure(*group, int(members.sum()), int(flagged[members].sum()), roc.rates)
            for (group, members), roc in zip(groups.items(), findings.records.within, strict=True)
        ],
        clients=clients[["client", *FINDINGS]].reset_index(drop=True),
        records=records[["record", "client", *FINDINGS]].reset_index(drop=True),
    )
    return replace(result, audit=exposure, notes=[*result.notes, *_audit_notes(exposure)])


def _audit_notes(exposure: AuditResult) -> Iterator[Note]:
    yield note("audit-is-no-proof")
    for level, claim in exposure.claimed_epsilon.items():
        if claim is not None and (limit := exposure.epsilon[level]) > claim:
            yield note("epsilon-exceeds-claim", level=level, limit=limit, claim=claim)
    every = [*exposure.likelihood_ratio.values(), *(g.likelihood_ratio for g in exposure.groups)]
    if any(rate.value is None for rates in every for rate in rates.values()):
        yield note("few-non-members")
