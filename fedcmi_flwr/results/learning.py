"""Whether the model has learned anything. One that has not has no gaps, which means nothing."""

from collections.abc import Iterator
from dataclasses import replace

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import Note
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection

# To be clearly better, a risk lies this many standard errors below the trivial predictor's, and
# this share of it, since that risk is measured too.
ERRORS, SHARE = 3, 0.05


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
