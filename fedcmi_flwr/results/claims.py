"""What may be claimed about a point, and the caveats that go with its numbers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis.bounds import holdout
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import Certificate, Note
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.theory.privacy import Limits, limits

FEW_DRAWS = 8
SMALL_POOL = 30
WHOLE_FILE = "the scaling was fitted on the whole file, held-out records included"

RESTATED = Note(
    "On 0-1 loss the pooled bounds are functions of the measured losses. They restate the "
    "measured gap, and neither predict nor confirm it."
)
GRADED = Note(
    "This loss has many values, so chance inflates the information and the bounds, the more so "
    "the smaller the gap. The lower ends of their intervals allow for that."
)
NO_SUPERSAMPLE = Note(
    "Design `split` has no CMI terms or bounds: they need a supersample, which "
    'design.kind = "fresh" or "mirror" gives.'
)
BIASED = Note(
    "The `paper` estimator is for reproduction. It has few runs for each term, so it counts "
    "chance as information, and its intervals leave that bias out."
)
NO_REPEATS = Note(
    "The `paper` estimator needs a client to train repeatedly on one draw, and none does here. "
    "Its out-of-sample information is 0 whatever the losses, so its bounds are not valid. Use the "
    'pooled estimator, or design.kind = "paper".',
    warning=True,
)


def caveats(selection: Selection) -> Iterator[Note]:
    """What limits every number of a point, the gravest first."""
    runs, diverged, facts = len(selection.runs), selection.diverged, selection.facts
    if diverged:
        left_out = "Their pairs are" if selection.design == "mirror" else "They are"
        rest = (
            f"{left_out} left out, so the numbers describe only training that held together."
            if runs
            else "No run is left to measure."
        )
        noisy = ", or a higher train.diverged_above if the noise did it" * bool(facts.privacy)
        yield Note(
            f"{_count(len(diverged), 'run')} diverged (run {diverged[0].index}: "
            f"{diverged[0].diverged.rstrip('.')}). {rest} Try a lower train.lr{noisy}.",
            warning=True,
        )
    if selection.unfinished:
        yield Note(
            f"The study is unfinished, with {_count(selection.unfinished, 'run')} to go. Repeat "
            "the `fedcmi run` command to resume it.",
            warning=True,
        )
    draws = len(set(selection.unit))
    unit = "run" if selection.design in ("audit", "split") else "draw"
    if draws == 1:
        yield Note(f"There are no intervals: they need at least 2 {unit}s.", warning=True)
    elif 1 < draws < FEW_DRAWS:
        yield Note(
            f"The intervals rest on only {draws} {unit}s, and are unreliable below {FEW_DRAWS}.",
            warning=True,
        )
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
    if selection.design == "audit":
        yield Note(
            "An audit has one draw. Its intervals are over runs, and describe that draw only."
        )
    yield from (Note(text, warning=True) for text in facts.warnings)


def unbounded(selection: Selection, losses: NDArray[Any]) -> str | None:
    """Why these losses cannot be rescaled to [0, 1], if they cannot."""
    if selection.loss_range is None:
        return f"the loss `{selection.loss}` has no finite range (see evaluate.loss_range)"
    low, high = selection.loss_range
    least, most = float(losses.min()), float(losses.max())
    if least < low or most > high:
        beyond = most if most > high else least
        return f"a loss of {beyond:.7g} lies outside [{low:g}, {high:g}], and none is ever clipped"
    return None


def certificate(selection: Selection, failure: float) -> tuple[Certificate | None, list[Note]]:
    """The hold-out certificate. Its run and round are fixed, so that nobody chooses by looking."""
    if not selection.runs:
        return None, []
    run = selection.runs[0]
    unseen = run.table.role == Role.UNSEEN
    losses = run.losses[selection.loss][-1, unseen]
    # A loss beyond the declared range in any run shows that the range is wrong.
    last = np.concatenate([each.losses[selection.loss][-1] for each in selection.runs])
    reason = _dependence(selection) or unbounded(selection, last)
    if run.index != 0:
        reason = reason or "it is always for run 0, which is left out"
    if reason or selection.loss_range is None:
        return None, [Note(f"There is no certificate for new clients: {reason}.")]

    _, client = np.unique(run.table.client[unseen], return_inverse=True)
    by_client = np.bincount(client, losses) / np.bincount(client)
    low, high = selection.loss_range
    risk, clients = float(by_client.mean()), len(by_client)
    limit = low + (high - low) * float(holdout((risk - low) / (high - low), clients, failure))
    found = Certificate(limit, 1 - failure, risk, clients, int(run.rounds[-1]))
    declared = []
    if selection.facts.pool:
        declared.append("the pool is a random sample of the clients that matter")
    if selection.loss != "error":
        declared.append(f"no client's loss ever leaves [{low:g}, {high:g}]")
    note = Note(
        f"The certificate is as true as what the study declares: {', and '.join(declared)}."
    )
    return found, [note] if declared else []


def _dependence(selection: Selection) -> str | None:
    """Why the unseen clients may not be an independent test of the model."""
    if selection.design is None:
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
    if selection.facts.privacy is None:
        return None, []
    if selection.facts.scaling == "whole-file" or selection.diverged:
        chosen = "runs that diverged are left out, and which those are depends on the records"
        why = chosen if selection.diverged else WHOLE_FILE
        return None, [Note(f"The privacy limits are withheld: {why}.", warning=True)]
    seen = [selection.losses(run) for run in selection.runs]
    if seen and (reason := unbounded(selection, np.concatenate(seen))):
        return None, [Note(f"The privacy limits are left out: {reason}.")]
    if selection.loss_range is None:
        return None, []
    low, high = selection.loss_range
    unit = limits(selection.facts.privacy, samples=selection.population["samples"])
    scaled = {gap: getattr(unit, gap) * (high - low) for gap in GAPS}
    note = Note(
        "The privacy limits are formulas on the declared noise, known before training, and a limit "
        f"of {high - low:g} says nothing. With seeded noise and stored losses this measures a "
        "private algorithm: it is not a private release."
    )
    return replace(unit, **scaled), [note]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
