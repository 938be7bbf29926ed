"""The caveats that go with all of a point's numbers."""

from collections.abc import Iterator

import numpy as np

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.results.learning import learned_nothing
from fedcmi_flwr.results.objects import Note
from fedcmi_flwr.results.risks import ClientMeans
from fedcmi_flwr.results.selection import Selection

FEW_DRAWS = 8
SMALL_POOL = 30
MUCH_MISSING = 0.1  # of a pool's records or clients
GRADIENTS = {
    "wrong": "These results are wrong. An earlier fedcmi trained this model on wrong gradients "
    "under record-level privacy. Train the study again, in a new ledger.",
    "unchecked": "An earlier fedcmi trained this model under record-level privacy without checking "
    "its gradients. They may be wrong, and then so are these results and epsilon. Repeating the "
    "`fedcmi run` command checks the model.",
}


def caveats(selection: Selection, means: ClientMeans, risks: Risks) -> Iterator[Note]:
    """What limits every number of a point. Divergence comes first, for `verbs.divergence`."""
    facts = selection.facts
    if selection.diverged:
        yield Note(_divergence(selection), warning=True)
    if facts.gradients in GRADIENTS:
        yield Note(GRADIENTS[facts.gradients], warning=True)
    yield from learned_nothing(selection)
    if selection.unfinished:
        yield Note(
            f"The study is unfinished, with {_count(selection.unfinished, 'run')} to go. Repeat "
            "the `fedcmi run` command to resume it.",
            warning=True,
        )
    draws, unit = len(set(selection.unit)), facts.design.unit
    if draws == 1:
        yield Note(f"There are no intervals: they need at least 2 {unit}s.", warning=True)
    elif 1 < draws < FEW_DRAWS:
        yield Note(
            f"The intervals rest on only {draws} {unit}s, and are unreliable below {FEW_DRAWS}.",
            warning=True,
        )
    elif risks.freedom is not None and risks.freedom.min() < FEW_DRAWS - 1:
        yield Note(
            "The largest clients had one of their roles in only a few runs, so the intervals are "
            "wide and unreliable. Raise design.runs.",
            warning=True,
        )
    if selection.whole_pool and selection.runs:
        yield from _missing_roles(means)
    if facts.pool:
        scope = (
            f"The clients come from a fixed pool of {len(facts.pool)}. The intervals describe that "
            "pool, not clients beyond it, and more runs do not change that."
        )
        small = len(facts.pool) < SMALL_POOL
        doubt = " A pool this small says little about new clients: their gaps may lie far outside."
        yield Note(scope + doubt * small, warning=small)
    if facts.left_out:
        yield Note(
            f"{_count(len(facts.left_out), 'client')} had too few records to be drawn. No number "
            "here, a certificate included, says anything about clients that small.",
            warning=facts.sampling == "independent",
        )
    if facts.design.audit:
        yield Note(
            "An audit has one draw. Its intervals are over runs, and describe that draw only."
        )
    for text in dict.fromkeys([*facts.warnings, *selection.warnings]):
        yield Note(text, warning=True)


def _divergence(selection: Selection) -> str:
    first, count = selection.diverged[0], len(selection.diverged)
    left_out = "Their pairs are" if selection.facts.design.paired else "They are"
    rest = (
        f"{left_out} left out, so the numbers describe only training that held together."
        if selection.runs
        else "No run is left to measure."
    )
    advice = "Try a lower train.lr, in a new ledger."
    if kept := sum(len(run.rounds) > 0 for run in selection.diverged):
        whose = "the loss" if kept == count else f"in {kept} of them the loss"
        advice += (
            f" Since {whose} only rose, as privacy's noise can make it, you can also count those "
            "runs: raise train.diverged_above and repeat the `fedcmi run` command, which trains "
            "none of them again."
        )
    reason = first.diverged.rstrip(".")
    return f"{_count(count, 'run')} diverged (run {first.index}: {reason}). {rest} {advice}"


def _missing_roles(means: ClientMeans) -> Iterator[Note]:
    missing = means.records.sum(axis=0).min(axis=1) == 0
    if missing.all():
        yield Note(
            "No client has both taken part and been unseen. So the participation gap compares "
            "different clients, and even a model that ignores its data would show one. Raise "
            "design.runs.",
            warning=True,
        )
    elif missing.any():
        share = float(np.average(missing, weights=means.size[0]))
        yield Note(
            f"{missing.sum()} of {len(missing)} clients, with {share:.1%} of the records, were "
            "never unseen or never took part. The participation gap and the percentiles are the "
            "other clients', and the risks take that gap to hold for all. Raise design.runs to "
            "measure them too.",
            warning=bool(max(share, missing.mean()) > MUCH_MISSING),
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
