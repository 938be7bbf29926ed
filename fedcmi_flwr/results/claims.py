"""What may be claimed about a point: its certificates, and the limits that privacy gives."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.bounds import holdout
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.analysis.tail import SHARE, clients_needed, tail_limit
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.notes import Note, note
from fedcmi_flwr.results.objects import Certificate, TailCertificate
from fedcmi_flwr.results.selection import SHARED, Selection
from fedcmi_flwr.study.data_keys import ON_NODES
from fedcmi_flwr.theory.privacy import Limits, limits

WHOLE_FILE = "the scaling was fitted on the whole file, held-out records included"


def certificates(
    selection: Selection, failure: float
) -> tuple[Certificate | None, TailCertificate | None, list[Note]]:
    """Return the certificates for new clients' mean and tail, and the notes on them.

    They need sums. Their run and round are fixed, so that nobody chooses by looking.
    """
    if not (selection.runs and selection.role == Role.UNSEEN and selection.is_mean):
        return None, None, []
    if reason := _why_no_certificate(selection):
        return None, None, [note("no-certificate", reason=reason)]
    last = replace(selection, round=int(selection.runs[0].rounds[-1]))
    by_client = last.sums.loss[0, last.sums.records[0, :, Role.UNSEEN] > 0, Role.UNSEEN]
    if not len(by_client) or np.isnan(by_client).any():
        return None, None, [note("no-certificate", reason="an unseen client's loss is missing")]
    clients, mean, tail, notes = len(by_client), None, None, []
    if reason := last.why_unbounded:
        notes.append(note("no-mean-certificate", reason=reason))
    else:
        (low, high), risk = last.ends, float(by_client.mean())
        limit = low + (high - low) * float(holdout((risk - low) / (high - low), clients, failure))
        mean = Certificate(limit, 1 - failure, risk, clients, last.round)
    if (most := tail_limit(by_client, SHARE, failure)) is None:
        notes.append(note("no-tail-certificate", needed=clients_needed(SHARE, failure)))
    else:
        tail = TailCertificate(most, SHARE, 1 - failure, clients, last.round)
    if mean or tail:
        notes += _conditions(selection, of_mean=bool(mean))
    return mean, tail, notes


def _conditions(selection: Selection, *, of_mean: bool) -> Iterator[Note]:
    """Say what a certificate rests on, and what it is of. Only that of the mean needs a range."""
    declared, (low, high) = [], selection.declared_ends
    if selection.facts.pool:
        declared.append("the pool is a random sample of the clients that matter")
    if of_mean and selection.is_stored and (selection.is_users or selection.name != "error"):
        declared.append(f"no client's loss ever leaves [{low:g}, {high:g}]")
    if declared:
        yield note("certificate-assumptions", declared=", and ".join(declared))
    if of_mean and selection.whole_pool:
        yield note("certificate-unweighted")
    if selection.scored != "shared":
        yield note(f"certificate-{selection.scored}")


def _why_no_certificate(selection: Selection) -> str:
    facts = selection.facts
    if selection.metric.best != "lowest":
        return "lower is not better here"
    if not selection.is_ledger:
        return (
            "arrays do not say whether their clients are independent. If they are, "
            "fedcmi_flwr.analysis.bounds.holdout gives one"
        )
    if facts.scaling == "whole-file":
        return WHOLE_FILE
    if facts.embedding or facts.sampling == "dependent":
        return "this partition's clients depend on each other"
    if facts.sampling == "pool":
        return (
            "it needs independent clients. If the pool is a random sample of the clients that "
            "matter, set population.independent = true"
        )
    return "it is always for run 0, which has not finished" if selection.runs[0].index else ""


def privacy(selection: Selection) -> tuple[Limits | None, list[Note]]:
    """Return the limits that differential privacy puts on the gaps, in the loss's units."""
    if selection.facts.privacy is None or not selection.runs:
        return None, []
    if reason := _why_outside_guarantee(selection):
        return None, [note("outside-privacy-guarantee", reason=reason)]
    if reason := selection.why_unbounded if selection.is_mean else "they need a mean over records":
        return None, [note("no-privacy-limits", reason=reason)]
    low, high = selection.ends
    unit = limits(selection.facts.privacy, samples=selection.study["population"]["samples"])
    scaled = {gap: getattr(unit, gap) * (high - low) for gap in GAPS}
    notes = [note("privacy-limits", span=high - low)]
    if dig(selection.study, "data.source") != ON_NODES:
        notes.append(note("privacy-is-simulated"))
    elif unit.level == "client":
        notes.append(note("privacy-at-coordinator"))
    else:
        overall, total = selection.facts.privacy.get("all_runs"), "there is no guarantee"
        if overall and overall["runs"] >= len(selection.runs):
            unit = replace(unit, epsilon_all_runs=limits(overall, samples=1).epsilon)
            total = f"it is {unit.epsilon_all_runs:.3g}"
        notes.append(note("privacy-covers-updates", epsilon=unit.epsilon, total=total))
    return replace(unit, **scaled), notes


def claimed_epsilon(selection: Selection) -> dict[str, float | None]:
    """Return the study's epsilon for replacing one of the "records" and one of the "clients"."""
    if selection.facts.privacy is None or _why_outside_guarantee(selection):
        return dict.fromkeys(("clients", "records"))
    claim = limits(selection.facts.privacy, samples=selection.study["population"]["samples"])
    return {"clients": claim.epsilon if claim.level == "client" else None, "records": claim.epsilon}


def _why_outside_guarantee(selection: Selection) -> str:
    facts = selection.facts
    if facts.alone:
        return "they are for one shared model, and each client trained its own"
    # The shared model is no way out: it holds the mean of the personal tensors.
    if facts.scored == "personal" or dig(selection.study, "model.personal"):
        return "personal tensors are outside the guarantee"
    if selection.scored == "adapted":
        return (
            "adaptation is outside the guarantee, which covers only the shared model "
            f"(`--loss {SHARED}{selection.loss}`)"
        )
    return WHOLE_FILE if facts.scaling == "whole-file" else ""
