"""The caveats that go with all of a point's numbers."""

from collections.abc import Iterator

import numpy as np

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.results.objects import BeyondPool, Note
from fedcmi_flwr.results.risks import ClientMeans, is_centred
from fedcmi_flwr.results.selection import Selection

FEW_DRAWS = 8
SMALL_POOL = 30
ROUGH_UP_TO = 10  # clients, for the intervals beyond a pool
MUCH_MISSING = 0.1  # of a pool's records or clients
OPPOSED, LEAST_TO_OPPOSE = -0.3, 50  # a correlation, and the records that it needs
GRADIENTS = {
    "wrong": "These results are wrong. An earlier fedcmi trained this model on wrong gradients "
    "under record-level privacy. Train the study again, in a new ledger.",
    "unchecked": "An earlier fedcmi trained this model under record-level privacy without checking "
    "its gradients. They may be wrong, and then so are these results and epsilon. Repeating the "
    "`fedcmi run` command checks the model.",
}


def caveats(
    selection: Selection,
    means: ClientMeans,
    risks: Risks,
    wider: BeyondPool | None,
    learning: list[Note],
) -> Iterator[Note]:
    """What limits every number of a point. Divergence comes first, for `verbs.divergence`."""
    facts = selection.facts
    if selection.diverged:
        yield Note(_divergence(selection), warning=True)
    if facts.gradients in GRADIENTS:
        yield Note(GRADIENTS[facts.gradients], warning=True)
    yield from learning
    if selection.unfinished:
        yield Note(
            f"The study is unfinished, with {_count(selection.unfinished, 'run')} to go. Repeat "
            "the `fedcmi run` command to resume it.",
            warning=True,
        )
    draws, unit = len(set(selection.unit)), facts.design.unit
    if facts.design.block:
        yield from _blocks(draws)
    elif draws == 1:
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
    if selection.whole_pool and selection.runs and not (facts.design.block or facts.alone):
        yield from _missing_roles(means)
        yield from _rare_sets(means)
    if is_centred(selection):
        yield Note(
            "The gaps are centred: the luck of which records were held out is taken from them. So "
            "they differ a little from the differences of the risks."
        )
    yield from _of_the_metric(selection, means)
    if facts.alone:
        yield Note(
            "Each client trained alone and is scored on its own model. So nothing is measured on "
            "unseen clients, and there is no participation gap, bound, certificate or audit."
        )
    if facts.pool and not facts.design.block:
        scope = (
            f"The clients come from a fixed pool of {len(facts.pool)}. The intervals describe that "
            "pool, not clients beyond it, and more runs do not change that."
        )
        small = len(facts.pool) < SMALL_POOL
        doubt = " A pool this small says little about new clients: their gaps may lie far outside."
        yield Note(scope + doubt * small, warning=small)
    if wider and selection.runs:
        yield _beyond(selection, wider.clients)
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
    for remark in dict.fromkeys([*facts.warnings, *selection.warnings]):
        code, text = ("", remark) if isinstance(remark, str) else remark
        yield Note(text, warning=True, code=code)


def runs_backwards(selection: Selection) -> Iterator[Note]:
    """A warning if an own loss goes against the training loss, as an accuracy does."""
    trained = selection.prefix + selection.facts.training_loss
    if not (selection.own_losses and selection.runs) or selection.metric:
        return
    if trained not in (run := selection.runs[0]).losses:
        return
    both = np.array([selection.losses(run), run.at(trained, selection.round)], float)
    is_enough = both.shape[1] >= LEAST_TO_OPPOSE and both.std(axis=1).all()
    if is_enough and np.corrcoef(both)[0, 1] < OPPOSED:
        yield Note(
            f"The {selection.loss_name} is high where the training loss is low, so higher seems "
            "better. But lower counts as better in model.losses: every gap has the opposite sign, "
            "and what is called worst is best. Return an error, or the negative, in its place.",
            warning=True,
        )


def _divergence(selection: Selection) -> str:
    first, count = selection.diverged[0], len(selection.diverged)
    design = selection.facts.design
    left_out = (
        "Their pairs are" if design.paired else "Their blocks are" if design.block else "They are"
    )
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


def _rare_sets(means: ClientMeans) -> Iterator[Note]:
    clients, unseen = means.records.shape[1], int((means.records[0, :, 2] > 0).sum())
    if clients < SMALL_POOL and unseen > 1:
        yield Note(
            f"Each run leaves out {unseen} of only {clients} clients. If a rare set of them is "
            "harder to do without, the runs may miss it, and the intervals then fall short however "
            'many there are. design.kind = "crossval" leaves out every client equally often.',
            warning=True,
        )


def _blocks(count: int) -> Iterator[Note]:
    if count == 1:
        yield Note(
            "With one block, the pool's own risks and gaps have no intervals. Read those beyond "
            "the pool, and each site's own."
        )
    elif count:
        yield Note(
            "The intervals of the pool's own risks and gaps only show how they vary with the deal "
            "of the folds, on these very records. For other records or clients, read those beyond "
            "the pool, and each site's own."
            + f" They rest on {count} blocks, and are unreliable below {FEW_DRAWS}."
            * (count < FEW_DRAWS),
            warning=True,
        )


def _beyond(selection: Selection, clients: int) -> Note:
    text = (
        f"The intervals beyond the pool take its {_count(clients, 'measured client')} to be a "
        "random sample of the clients that matter."
    )
    if selection.facts.embedding:
        text += " Clusters of one data set are no such sample."
    rough = clients <= ROUGH_UP_TO
    return Note(text + f" They are rough up to {ROUGH_UP_TO} clients." * rough, warning=rough)


def _of_the_metric(selection: Selection, means: ClientMeans) -> Iterator[Note]:
    name = selection.loss_name
    if selection.own_losses and selection.facts.pool and not selection.metric:
        yield Note(f"Sites are ranked and compared as if a lower {name} were better.")
    if selection.best == "highest":
        yield Note(f"A higher {name} is better. Its gaps are signed so that positive is worse.")
    if selection.best == "zero":
        yield Note(
            f"The {name} is best at 0, and above 0 the model predicts too little. Sites that err "
            "in opposite directions cancel in a mean, and a positive gap need not be worse."
        )
    if selection.is_mean:
        return
    yield Note(f"The {name} is no mean over records, so it has no CMI bound or certificate.")
    had, known = means.records[..., 1:] > 0, ~np.isnan(means.loss[..., 1:])
    if selection.whole_pool:
        had, known = had.max(axis=0), known.max(axis=0)
    if lacking := int((had & ~known).any(axis=-1).sum()):
        clients = int(had.any(axis=-1).sum())
        yield Note(
            f"{lacking:,} of {clients:,} clients never held out two classes together in one of "
            f"their roles, so they have no {name} there and are left out.",
            warning=lacking > MUCH_MISSING * clients,
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
