"""An audit's arrays, with the names of the clients and records that they are about."""

from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.audit import MIN_RUNS, audit
from fedcmi_flwr.results.objects import AuditResult, Note, PointResult
from fedcmi_flwr.results.selection import Selection

FINDINGS = ["flagged", "q_value", "auc", "shift", "information", "chance"]
NO_PROOF = Note(
    "audit-is-no-proof",
    "Low leakage here does not prove privacy: the audit tries one attack, on the loss alone, and "
    "the weights or the updates may reveal more.",
)


def with_audit(result: PointResult, selection: Selection) -> PointResult:
    """Add the audit of a point's runs to its results."""
    if len(selection.runs) < MIN_RUNS:
        note = Note("no-audit", f"There is no audit: it needs {MIN_RUNS} runs.", warning=True)
        return replace(result, notes=[*result.notes, note])
    sample, table, pool = selection.supersample(), selection.runs[0].table, selection.facts.pool
    findings = audit(selection.sign * sample.loss.astype(float), sample.V, sample.U)
    row_of_place = np.argsort(table.place)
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
        false_discovery=findings.false_discovery,
        attack={"clients": findings.clients.attack, "records": findings.records.attack},
        clients=clients[["client", *FINDINGS]].reset_index(drop=True),
        records=records[["record", "client", *FINDINGS]].reset_index(drop=True),
        loss_name=selection.loss_name,
        flagged={"clients": int(clients.flagged.sum()), "records": int(records.flagged.sum())},
    )
    return replace(result, audit=exposure, notes=[*result.notes, NO_PROOF])
