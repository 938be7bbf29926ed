"""What a predictor that ignores its input scores, to stand beside the model."""

from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import METRICS, STORED, logits_of
from fedcmi_flwr.ledger import Role, Run
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import Selection

MOST_RUNS = 16


def trivial(selection: Selection) -> tuple[float | None, Floats | None]:
    """Return its held-out risk, and with a pool and stored labels also that of each client.

    It gives every record the classes' shares or the labels' mean, or for absolute error their
    median, over all the clients.
    """
    facts, name = selection.facts, selection.loss.removeprefix(selection.prefix)
    is_ours = selection.metric or (name in STORED and not selection.own_losses)
    if not (facts.scores and selection.runs and is_ours):
        return facts.trivial.get(name), None
    runs = selection.runs[: facts.design.block or None]  # one block has every record in every role
    labels = np.concatenate(
        [run.labels for run in runs[: facts.design.block or MOST_RUNS] if run.labels is not None]
    )
    if labels.ndim == 1:
        guess = np.bincount(labels, minlength=len(facts.classes or ())) / len(labels)
    else:
        guess = (
            np.median(labels, axis=0) if name == "absolute" else labels.mean(axis=0, dtype=float)
        )
    if selection.task != "regression":  # a class that no record has gets a tiny probability
        guess = logits_of(guess.clip(1e-12, 1 - 1e-12), labels)
    of_records = METRICS[name].of_records if selection.metric else STORED[name]

    def guessed(run: Run) -> Run:
        assert run.labels is not None
        scores = np.broadcast_to(guess, (len(run.labels), len(guess)))
        losses = {selection.loss: of_records(scores, run.labels)[None]} if of_records else {}
        return replace(run, rounds=np.array([selection.round]), losses=losses, scores=scores[None])

    constant = replace(selection, runs=list(map(guessed, runs)))
    means = ClientMeans.of(constant)
    risk = risks_of(constant, means).risk["val"].value
    if not facts.pool:
        return risk, None
    val, unseen = means.of_pool(len(facts.pool)).T[Role.VAL :]
    return risk, np.where(np.isnan(unseen), val, unseen)
