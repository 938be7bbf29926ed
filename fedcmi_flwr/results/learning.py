"""Whether the model has learned more than a trivial predictor, which has no gaps either."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import METRICS, STORED, logits_of
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Role, Run
from fedcmi_flwr.results.objects import Note
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.study.keys import is_reference

# To be clearly better, a risk lies this many standard errors below the trivial predictor's, and
# this share of it, since that risk is measured too.
ERRORS, SHARE = 3, 0.05
STEEP = 0.1  # a late fall of this share of the risk, or of its lead over the trivial predictor
OPPOSED, LEAST_TO_OPPOSE = -0.3, 50  # a correlation, and the records that it needs
MOST_RUNS = 16


def learning_note(selection: Selection, risks: Risks) -> Note | None:
    """Return a note on a model that has learned little, or that is still learning."""
    if not selection.is_ledger:
        return None
    return (
        _not_learned(selection) or _barely_learned(selection) or _still_learning(selection, risks)
    )


def evidence_of_score(selection: Selection) -> str | None:
    """Return how a user's loss behaves as if higher were better, if it does and is not declared."""
    if not (selection.runs and selection.has_undeclared_direction) or selection.metric:
        return None
    run, trained = selection.runs[0], selection.prefix + selection.facts.training_loss
    if selection.loss == trained:
        # Our trainers lower the first loss. A user's function may train on something else.
        change = _training_change(selection)
        if is_reference(dig(selection.study, "method.name")) and change:
            start, end = change
            if end - start > SHARE * abs(start):
                return f"rose from {start:.3g} to {end:.3g} on the training records"
    elif trained in run.losses:
        both = np.array([selection.losses(run), run.at(trained, selection.round)], float)
        is_enough = both.shape[1] >= LEAST_TO_OPPOSE and both.std(axis=1).all()
        if is_enough and np.corrcoef(both)[0, 1] < OPPOSED:
            return "is high where the training loss is low"
    return None


def _not_learned(selection: Selection) -> Note | None:
    """Return a note unless the model beats the trivial predictor on held-out records.

    It may do so by the chosen loss or by the default one: an overconfident model has learned
    though its cross-entropy is high, and so has one that only makes a rare label likelier.
    """
    facts, prefix = selection.facts, selection.prefix
    default = next(iter(facts.losses))
    if default not in facts.trivial:
        return None
    names = {default, selection.loss.removeprefix(prefix)} & set(facts.trivial)
    better = {
        role
        for name in names
        for role in _roles_better_than(facts.trivial[name], replace(selection, loss=prefix + name))
    }
    if Role.VAL in better:
        return None
    model = "shared model" if prefix else "model"
    if selection.round != selection.runs[0].rounds[-1]:
        model += f" of round {selection.round}"
    rival = (
        f"no better, or not clearly better, than always giving the "
        f"{'mean' if default == 'squared' else 'most common label'} "
        f"({replace(selection, loss=default).loss_name} {facts.trivial[default]:.3g})"
    )
    if Role.TRAIN in better:
        return Note(
            "memorized",
            f"On held-out records the {model} is {rival}. It does better on its training records, "
            "so its out-of-sample gap shows what it memorised, and a small participation gap does "
            "not mean that it serves new clients well.",
            warning=True,
        )
    return Note(
        "not-learned",
        f"The {model} is {rival}, even on its training records. Small gaps then mean nothing: a "
        "model that ignores its data has none.",
        warning=True,
    )


def _roles_better_than(trivial: float, selection: Selection) -> Iterator[Role]:
    """Yield the participants' roles in which the model's risk is clearly below `trivial`."""
    risks = risks_of(selection).risk
    for role in (Role.TRAIN, Role.VAL):
        first = next(run for run in selection.runs if role in run.table.role)
        risk, losses = risks[RISKS[role]], selection.losses(first)[first.table.role == role]
        # Few runs measure their own spread badly, and one not at all.
        least = float(losses.std(dtype=float)) / (len(losses) * len(selection.runs)) ** 0.5
        margin = max(ERRORS * max(risk.se or 0, least), SHARE * trivial)
        if risk.value is not None and risk.value < trivial - margin:
            yield role


def _training_change(selection: Selection) -> tuple[float, float] | None:
    """Return the training loss on the training records, untrained and now, if both are known."""
    name, runs = selection.prefix + selection.facts.training_loss, selection.runs
    if not all(run.untrained and name in run.losses for run in runs):
        return None
    now = [run.at(name, selection.round)[run.table.role == Role.TRAIN].mean() for run in runs]
    return float(np.mean([run.untrained for run in runs])), float(np.mean(now))


def _barely_learned(selection: Selection) -> Note | None:
    """Users' losses and real nodes have no trivial predictor, so the untrained model stands in."""
    if selection.facts.trivial or not (change := _training_change(selection)):
        return None
    start, end = change
    trained = replace(selection, loss=selection.prefix + selection.facts.training_loss)
    if trained.sign * (start - end) >= SHARE * abs(start):
        return None
    return Note(
        "undertrained",
        f"On its training records the model's {trained.loss_name} is {end:.3g} at round "
        f"{selection.round}, against {start:.3g} untrained. If it has learned that little, small "
        "gaps mean nothing: a model that ignores its data has none.",
        warning=True,
    )


def _still_learning(selection: Selection, risks: Risks) -> Note | None:
    """Return a note if the held-out risk fell steeply over the last third or so of the rounds.

    It is a warning if the model also has most of its way to go, and the fall exceeds the total gap.
    """
    rounds, last = selection.runs[0].rounds.tolist(), selection.round
    earlier = [round_ for round_ in rounds if last / 2 - 1 < round_ < last]
    if not earlier or last != rounds[-1] or selection.best == "zero":
        return None
    then = min(earlier, key=lambda round_: abs(round_ - 2 * last / 3))
    before = risks_of(replace(selection, round=then))
    change, now = (risks - before).risk["val"], risks.risk["val"].value
    if change.value is None or now is None or not (change.low is None or change.excludes_zero):
        return None
    trivial = 0.5 if selection.loss == "auc" and selection.metric else None
    trivial = selection.facts.trivial.get(selection.loss.removeprefix(selection.prefix), trivial)
    left = abs(1 - now) if selection.best == "highest" and now <= 1 else abs(now)
    lead = None if trivial is None else abs(trivial - now)
    fall = -selection.sign * change.value
    if fall <= (STEEP * left if lead is None else max(STEEP * min(left, lead), SHARE * lead)):
        return None
    text = (
        f"The model is still learning: from round {then} to {last} its {selection.loss_name} on "
        "held-out records improved steeply."
    )
    gaps = risks.gap["total"].value or risks.gap["out_of_sample"].value or 0
    if (lead is None or lead < left) and fall > gaps:
        return Note(
            "undertrained",
            f"{text} A model that has learned little has small gaps whatever the method, so these "
            "say little of the trained one. Raise train.rounds or train.lr, in a new ledger.",
            warning=True,
        )
    return Note(
        "still-learning",
        f"{text} The gaps and any ranking of methods hold for this round only.",
    )


def trivial_risks(selection: Selection) -> tuple[float | None, Floats | None]:
    """Return the trivial predictor's held-out risk and, with a pool and labels, each client's.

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
