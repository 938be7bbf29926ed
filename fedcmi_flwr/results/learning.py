"""Whether the model has learned anything. One that has not has no gaps, which means nothing."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import Note
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection

# To be clearly better, a risk lies this many standard errors below the trivial predictor's, and
# this share of it, since that risk is measured too.
ERRORS, SHARE = 3, 0.05
STEEP = 0.1  # a late fall of this share of the risk, or of its lead over the trivial predictor


def learned_nothing(selection: Selection) -> Iterator[Note]:
    """A warning, unless the model beats the trivial predictor on held-out records.

    It may do so by the chosen loss or by the default one: an overconfident model has learned
    though its cross-entropy is high, and so has one that only makes a rare label likelier.
    """
    facts, prefix = selection.facts, selection.prefix
    default = next(iter(facts.losses))
    if not selection.runs or default not in facts.trivial:
        return
    names = {default, selection.loss.removeprefix(prefix)} & set(facts.trivial)
    better = {
        role
        for name in names
        for role in _better(replace(selection, loss=prefix + name), facts.trivial[name])
    }
    if Role.VAL in better:
        return
    early = selection.round != selection.runs[0].rounds[-1]
    model = f"{'shared ' * bool(prefix)}model" + f" of round {selection.round}" * bool(early)
    rival = (
        f"no better, or not clearly better, than always giving the "
        f"{'mean' if default == 'squared' else 'most common label'} "
        f"({replace(selection, loss=default).loss_name} {facts.trivial[default]:.3g})"
    )
    if Role.TRAIN in better:
        text = (
            f"On held-out records the {model} is {rival}. It does better on its training records, "
            "so its out-of-sample gap shows what it memorised, and a small participation gap does "
            "not mean that it serves new clients well."
        )
    else:
        text = (
            f"The {model} is {rival}, even on its training records. Small gaps then mean nothing: "
            "a model that ignores its data has none."
        )
    yield Note(text, warning=True)


def learning_notes(selection: Selection, risks: Risks) -> Iterator[Note]:
    """What the learning curve shows of a model that `learned_nothing` has let pass."""
    if selection.runs and selection.is_ledger:
        yield from list(_barely_moved(selection)) or _still_learning(selection, risks)


def _barely_moved(selection: Selection) -> Iterator[Note]:
    """Own losses and real nodes have no trivial predictor, so the untrained model stands in."""
    facts, runs = selection.facts, selection.runs
    trained = replace(selection, loss=selection.prefix + facts.training_loss)
    if facts.trivial or not all(run.untrained and trained.loss in run.losses for run in runs):
        return
    start = float(np.mean([run.untrained for run in runs]))
    end = float(
        np.mean([trained.losses(r)[r.table.role == Role.TRAIN].mean(dtype=float) for r in runs])
    )
    if start - end < SHARE * abs(start):
        yield Note(
            f"On its training records the model's {trained.loss_name} is {end:.3g} at round "
            f"{selection.round}, against {start:.3g} untrained. If it has learned that little, "
            "small gaps mean nothing: a model that ignores its data has none.",
            warning=True,
        )


def _still_learning(selection: Selection, risks: Risks) -> Iterator[Note]:
    """A note if the held-out risk fell steeply over the last third or so of the rounds.

    It is a warning if the model also has most of its way to go, and the fall exceeds the total gap.
    """
    rounds, last = selection.runs[0].rounds.tolist(), selection.round
    earlier = [at for at in rounds if last / 2 - 1 < at < last]
    if not earlier or last != rounds[-1] or selection.best == "zero":
        return
    then = min(earlier, key=lambda at: abs(at - 2 * last / 3))
    before = risks_of(replace(selection, round=then))
    change, now = (risks - before).risk["val"], risks.risk["val"].value
    if change.value is None or now is None or not (change.se is None or change.excludes_zero):
        return
    name = selection.loss.removeprefix(selection.prefix)
    trivial = 0.5 if selection.loss == "auc" and selection.metric else None
    trivial = selection.facts.trivial.get(name, trivial)
    left = 1 - now if selection.best == "highest" else abs(now)
    lead = None if trivial is None else abs(trivial - now)
    fall = -selection.sign * change.value
    if fall <= (STEEP * left if lead is None else max(STEEP * min(left, lead), SHARE * lead)):
        return
    gaps = risks.gap["total"].value or risks.gap["out_of_sample"].value or 0
    is_early = (lead is None or lead < left) and fall > gaps
    text = (
        f"The model is still learning: from round {then} to {last} its {selection.loss_name} on "
        "held-out records clearly improved. "
    )
    if is_early:
        text += (
            "A model that has learned little has small gaps whatever the method, so these say "
            "little of the trained one. Raise train.rounds or train.lr, in a new ledger."
        )
    else:
        text += "The gaps and any ranking of methods hold for this round, and may change with more."
    yield Note(text, warning=is_early)


def _better(selection: Selection, trivial: float) -> Iterator[Role]:
    """The participants' roles in which the model is clearly better than `trivial`."""
    risk = risks_of(selection).risk
    for role in (Role.TRAIN, Role.VAL):
        first = next(run for run in selection.runs if role in run.table.role)
        found, losses = risk[RISKS[role]], selection.losses(first)[first.table.role == role]
        # Few runs measure their own spread badly, and one not at all.
        least = float(losses.std(dtype=float)) / (len(losses) * len(selection.runs)) ** 0.5
        margin = max(ERRORS * max(found.se or 0, least), SHARE * trivial)
        if found.value is not None and found.value < trivial - margin:
            yield role
