"""Notes on a point: why a number is null, and what limits those that are not."""

from collections.abc import Iterator

import numpy as np

from fedcmi_flwr.analysis.beyond import MIN_CLIENTS, MIN_FOR_NEW_CLIENT
from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.results.objects import BeyondPool, Note
from fedcmi_flwr.results.risks import ClientMeans, is_centred
from fedcmi_flwr.results.selection import Selection

FEW_DRAWS = 8  # below which no verdict is drawn
SMALL_POOL = 30
MUCH_MISSING = 0.1  # of a pool's records or clients


def run_notes(selection: Selection) -> Iterator[Note]:
    """Say why runs are missing, and repeat what was remarked before and during training."""
    if selection.diverged:
        yield Note("diverged", _describe_divergence(selection), warning=True)
    if selection.invalid:
        text = f"There are no results, since {selection.invalid.rstrip('.')}."
        yield Note("invalid", f"{text} Train the study again, in a new ledger.", warning=True)
    if selection.unfinished:
        yield Note(
            "unfinished",
            f"The study is unfinished, with {_count(selection.unfinished, 'run')} to go. Repeat "
            "the `fedcmi run` command to resume it.",
            warning=True,
        )
    for remark in dict.fromkeys([*selection.facts.warnings, *selection.warnings]):
        code, text = ("", remark) if isinstance(remark, str) else remark
        yield Note(code, text, warning=True)


def _describe_divergence(selection: Selection) -> str:
    first = selection.diverged[0]
    text = (
        f"{_count(len(selection.diverged), 'run')} diverged (run {first.index}: "
        f"{first.diverged.rstrip('.')}). There are no risks or gaps, since any runs that held "
        "together would flatter the setting. Try a lower train.lr, in a new ledger."
    )
    if any(len(run.rounds) == 0 for run in selection.diverged):
        return text
    text += (
        " Since the loss only rose, as privacy's noise can make it, you can also count those runs: "
        "raise train.diverged_above and repeat the `fedcmi run` command, which trains none of them "
        "again."
    )
    if selection.has_undeclared_direction:
        text += " If it is a score that should rise, name it in evaluate.higher_is_better."
    return text


def design_notes(selection: Selection, means: ClientMeans, risks: Risks) -> Iterator[Note]:
    """Say what the design leaves unmeasured, and what its intervals describe."""
    design, draws = selection.facts.design, len(set(selection.unit))
    if design.block:
        yield Note(
            "blocks",
            "Blocks differ only in the deal of the folds, and so do any intervals in the JSON's "
            "`risk` and `gap`. The intervals shown here are those of `reported`.",
        )
    elif risks.risk["train"].low is None:
        text = f"There are no intervals from only {_count(draws, design.unit)}. Add runs."
        yield Note("no-intervals", text, warning=True)
    elif draws < FEW_DRAWS:
        text = f"A verdict needs {FEW_DRAWS} independent {design.unit}s, and there are {draws}."
        yield Note("few-draws", text, warning=True)
    yield Note(
        "percentile-intervals",
        "Of the percentiles across clients, only the quartiles of a design that draws a "
        "supersample have intervals. No other was found to hold.",
    )
    if design.audit:
        text = "An audit has one draw. Its intervals are over runs, and describe that draw only."
        yield Note("one-draw", text)
    if selection.facts.alone:
        yield Note(
            "trained-alone",
            "Each client trained alone and is scored on its own model. So nothing is measured on "
            "unseen clients, and there is no participation gap, bound, certificate or audit.",
        )
    elif selection.whole_pool and not design.block:
        yield from _missing_roles(means)
    if is_centred(selection):
        yield Note(
            "centred",
            "The gaps are centred: the sampling noise of which records were held out is taken from "
            "them. So they differ a little from the differences of the risks.",
        )


def _missing_roles(means: ClientMeans) -> Iterator[Note]:
    missing = means.records.sum(axis=0).min(axis=1) == 0
    if missing.all():
        yield Note(
            "no-client-in-both-roles",
            "There is no participation gap, since no client has both taken part and been unseen. "
            "Raise design.runs.",
            warning=True,
        )
    elif missing.any():
        share = float(np.average(missing, weights=means.size[0]))
        yield Note(
            "missing-roles",
            f"{missing.sum()} of {len(missing)} clients, with {share:.1%} of the records, were "
            "never unseen or never took part. The participation gap and the percentiles are the "
            "other clients', and the risks take that gap to hold for all. Raise design.runs to "
            "measure them too.",
            warning=bool(max(share, missing.mean()) > MUCH_MISSING),
        )


def pool_notes(selection: Selection, beyond: BeyondPool | None) -> Iterator[Note]:
    """Say which clients the numbers are about."""
    facts = selection.facts
    if facts.pool and not facts.design.block:
        text = (
            f"The clients come from a fixed pool of {len(facts.pool)}. The intervals describe that "
            "pool, not clients beyond it, and more runs do not change that."
        )
        if len(facts.pool) < SMALL_POOL:
            text += " A pool this small says little about new clients."
            yield Note("small-pool", text, warning=True)
        else:
            yield Note("fixed-pool", text)
    if beyond:
        text = (
            f"The results beyond the pool take its {_count(beyond.clients, 'measured client')} to "
            "be a random sample of the clients that matter."
        )
        if facts.embedding:
            text += " Clusters of one data set are no such sample."
        yield Note("beyond-pool", text)
        if beyond.clients < MIN_CLIENTS:
            text = f"An interval for the wider population needs {MIN_CLIENTS} measured clients."
            yield Note("few-sites", text)
        if beyond.clients < MIN_FOR_NEW_CLIENT:
            text = f"A 95% interval for one new client needs {MIN_FOR_NEW_CLIENT} measured clients."
            yield Note("no-new-client-interval", text)
    if facts.left_out:
        yield Note(
            "clients-left-out",
            f"{_count(len(facts.left_out), 'client')} had too few records to be drawn. No number "
            "here, a certificate included, says anything about clients that small.",
            warning=facts.sampling == "independent",
        )


def metric_notes(selection: Selection, means: ClientMeans) -> Iterator[Note]:
    """Say how a metric differs from a loss."""
    name = selection.loss_name
    if selection.best == "highest":
        text = f"A higher {name} is better. Its gaps are signed so that positive is worse."
        yield Note("higher-is-better", text)
    if selection.best == "zero":
        yield Note(
            "best-at-zero",
            f"The {name} is best at 0, and above 0 the model predicts too little. Sites that err "
            "in opposite directions cancel in a mean, and a positive gap need not be worse.",
        )
    if selection.is_mean:
        return
    text = f"The {name} is no mean over records, so it has no CMI bound or certificate."
    yield Note("not-a-mean", text)
    had, known = means.records[..., 1:] > 0, ~np.isnan(means.loss[..., 1:])
    if selection.whole_pool:
        had, known = had.max(axis=0), known.max(axis=0)
    if lacking := int((had & ~known).any(axis=-1).sum()):
        clients = int(had.any(axis=-1).sum())
        yield Note(
            "metric-undefined",
            f"{lacking:,} of {clients:,} clients lack a class in one of their roles, so they have "
            f"no {name} of their own there.",
            warning=lacking > MUCH_MISSING * clients,
        )


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
