"""What may be claimed about a point: its certificates, and the limits that privacy gives."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis.bounds import holdout
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.analysis.tail import SHARE, clients_needed, tail_limit
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import Certificate, Note, TailCertificate
from fedcmi_flwr.results.selection import SHARED, Selection
from fedcmi_flwr.theory.privacy import Limits, limits

WHOLE_FILE = "the scaling was fitted on the whole file, held-out records included"


def unbounded(selection: Selection, losses: NDArray[Any]) -> str | None:
    """Why these losses cannot be rescaled to [0, 1], if they cannot."""
    if selection.loss_range is None:
        key = "evaluate.ranges" if selection.own_losses else "evaluate.loss_range"
        return f"the loss `{selection.loss}` has no finite range (see {key})"
    low, high = selection.loss_range
    least, most = float(losses.min()), float(losses.max())
    if least < low or most > high:
        beyond = most if most > high else least
        return f"a loss of {beyond:.7g} lies outside [{low:g}, {high:g}], and none is ever clipped"
    return None


def certificates(
    selection: Selection, failure: float
) -> tuple[Certificate | None, TailCertificate | None, list[Note]]:
    """Return the certificates for new clients' mean and tail, and the notes on them.

    Their run and round are fixed, so that nobody chooses by looking.
    """
    if not selection.runs or selection.facts.alone or not selection.is_mean:
        return None, None, []
    run = selection.runs[0]
    reason = "lower is not better here" if selection.best != "lowest" else _dependence(selection)
    if run.index != 0:
        reason = reason or "it is always for run 0, which has not finished"
    if reason:
        return None, None, [Note("no-certificate", f"There is no certificate: {reason}.")]

    unseen = selection.roles(run) == Role.UNSEEN
    _, client = np.unique(run.table.client[unseen], return_inverse=True)
    by_client = np.bincount(client, run.losses[selection.loss][-1, unseen]) / np.bincount(client)
    clients, last_round = len(by_client), int(run.rounds[-1])
    mean, tail, notes = None, None, []

    # A loss beyond the declared range in any run shows that the range is wrong.
    last = np.concatenate([each.losses[selection.loss][-1] for each in selection.runs])
    if reason := unbounded(selection, last):
        text = f"There is no certificate for new clients' mean loss: {reason}."
        notes.append(Note("no-mean-certificate", text))
    else:
        (low, high), risk = selection.ends, float(by_client.mean())
        limit = low + (high - low) * float(holdout((risk - low) / (high - low), clients, failure))
        mean = Certificate(limit, 1 - failure, risk, clients, last_round)

    if (most := tail_limit(by_client, SHARE, failure)) is None:
        text = _too_few(selection, clients_needed(SHARE, failure))
        notes.append(Note("no-tail-certificate", text))
    else:
        tail = TailCertificate(most, SHARE, 1 - failure, clients, last_round)
    if mean or tail:
        notes += _terms(selection, of_mean=bool(mean))
    return mean, tail, notes


def _too_few(selection: Selection, needed: int) -> str:
    remedy = (
        f"population.clients = {needed} gives them"
        if selection.facts.design.supersample
        else "that takes more clients, or a design that leaves more of them out"
    )
    return (
        f"A certificate for nine new clients in ten needs {needed:,} unseen clients in a run, and "
        f"there are fewer: {remedy}."
    )


def _terms(selection: Selection, *, of_mean: bool) -> Iterator[Note]:
    """What a certificate rests on, and what it is of. Only that of the mean needs a range."""
    declared, (low, high) = [], selection.ends
    if selection.facts.pool:
        declared.append("the pool is a random sample of the clients that matter")
    is_error = selection.loss == selection.prefix + "error" and not selection.own_losses
    if of_mean and not (selection.metric or is_error):
        declared.append(f"no client's loss ever leaves [{low:g}, {high:g}]")
    if declared:
        text = f"The certificate is as true as what the study declares: {', and '.join(declared)}."
        yield Note("certificate-assumptions", text)
    if of_mean and selection.whole_pool:
        text = "The certificate counts each client once, so it limits the unweighted risk."
        yield Note("certificate-unweighted", text)
    if selection.scored == "adapted":
        yield Note(
            "certificate-adapted",
            "The certificate holds for the model together with its adaptation: a new client must "
            "adapt it in the same way, on as much data.",
        )
    elif selection.scored == "personal":
        yield Note(
            "certificate-personal",
            "The certificate holds for what a new client gets with no adaptation: the model with "
            "the participants' mean in place of its personal tensors.",
        )


def _dependence(selection: Selection) -> str | None:
    """Why the unseen clients may not be an independent test of the model."""
    if not selection.is_ledger:
        return (
            "arrays do not say whether their clients are independent. If they are, "
            "fedcmi_flwr.analysis.bounds.holdout gives one"
        )
    if selection.facts.scaling == "whole-file":
        return WHOLE_FILE
    if selection.facts.embedding:
        return "semantic clients are clusters of one data set, so they depend on each other"
    if selection.facts.sampling == "independent":
        return None
    if selection.facts.sampling == "pool":
        return (
            "it needs independent clients. If the pool is a random sample of the clients that "
            "matter, set population.independent = true"
        )
    return "this partition's clients depend on each other"


def privacy(selection: Selection) -> tuple[Limits | None, list[Note]]:
    """The limits that differential privacy puts on the gaps, in the loss's units."""
    if selection.facts.privacy is None or not selection.runs:
        return None, []
    if reason := _outside_guarantee(selection):
        text = f"The privacy limits are withheld: {reason}."
        return None, [Note("outside-privacy-guarantee", text, warning=True)]
    if selection.is_mean:
        reason = unbounded(selection, np.concatenate([*map(selection.losses, selection.runs)]))
    else:
        reason = "they need a loss for each record"
    if reason:
        return None, [Note("no-privacy-limits", f"The privacy limits are left out: {reason}.")]
    low, high = selection.ends
    unit = limits(selection.facts.privacy, samples=selection.study["population"]["samples"])
    scaled = {gap: getattr(unit, gap) * (high - low) for gap in GAPS}
    note = Note(
        "privacy-limits",
        "The privacy limits are formulas on the declared noise, known before training, and a limit "
        f"of {high - low:g} says nothing. With seeded noise and stored losses this measures a "
        "private algorithm: it is not a private release.",
    )
    return replace(unit, **scaled), [note]


def _outside_guarantee(selection: Selection) -> str | None:
    """Why privacy's guarantee may not cover these losses."""
    facts = selection.facts
    if facts.alone:
        return "they are for one shared model, and each client trained its own"
    # The shared model is no way out: it holds the mean of the personal tensors.
    if facts.scored == "personal" or selection.study["model"].get("personal"):
        return "personal tensors are outside the guarantee"
    if selection.scored == "adapted":
        return (
            "adaptation is outside the guarantee, which covers only the shared model "
            f"(`--loss {SHARED}{selection.loss}`)"
        )
    return WHOLE_FILE if facts.scaling == "whole-file" else None
