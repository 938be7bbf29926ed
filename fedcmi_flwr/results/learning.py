"""Whether the model has learned more than a trivial predictor, which has no gaps either."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import TARGETS, trivial_scores
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Ledger, Role, Run
from fedcmi_flwr.ledger.manifest import FORMAT
from fedcmi_flwr.results.notes import Note, note
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.study.directions import undeclared_scores
from fedcmi_flwr.study.keys import is_reference

# To be clearly better, a risk lies this many standard errors below the trivial predictor's, and
# this share of it, since that risk is measured too.
ERRORS, SHARE = 3, 0.05
STEEP = 0.1  # a late fall of this share of the risk, or of its lead over the trivial predictor
OPPOSED, LEAST_TO_OPPOSE = -0.3, 50  # a correlation, and the records that it needs
MOST_RUNS = 16  # whose labels the trivial predictor is fitted on


def learning_note(selection: Selection, risks: Risks) -> Note | None:
    """Return a note on a model that has learned little, or that is still learning."""
    if not selection.is_ledger:
        return None
    little = _not_learned(selection) if selection.facts.trivial else _barely_learned(selection)
    return little or _still_learning(selection, risks)


def evidence_of_score(selection: Selection) -> str | None:
    """Return how a user's loss behaves as if higher were better, if it does and is not declared."""
    is_function = dig(selection.study, "model.losses")
    if not (selection.runs and is_function and selection.has_undeclared_direction):
        return None
    run, trained = selection.runs[0], selection.training_loss()
    if selection.loss == trained.loss:
        # Our trainers lower the first loss. A user's function may train on something else.
        start, end = _training_change(selection)
        if is_reference(dig(selection.study, "method.name")) and end - start > SHARE * abs(start):
            return f"rose from {start:.3g} to {end:.3g} on the training records"
    elif run.untrained and trained.loss in run.losses:
        both = np.array([selection.losses(run), trained.losses(run)], float)
        is_enough = both.shape[1] >= LEAST_TO_OPPOSE and both.std(axis=1).all()
        if is_enough and np.corrcoef(both)[0, 1] < OPPOSED:
            return "is high where the training loss is low"
    return None


def _not_learned(selection: Selection) -> Note | None:
    """Return a note unless the model beats the trivial predictor on held-out records.

    It may do so by any stored loss: an overconfident model has learned though its cross-entropy is
    high, and so has one that only makes a rare label likelier.
    """
    trivial, default = selection.facts.trivial, next(iter(selection.facts.losses))
    if default not in trivial:
        return None
    better = set()
    for name in trivial:
        judged = replace(selection, loss=selection.prefix + name)
        better |= set(_roles_better_than(trivial[name], judged))
    if Role.VAL in better:
        return None
    guess = "mean" if default == "squared" else "most common label"
    risk = f"{replace(selection, loss=default).metric.name} {trivial[default]:.3g}"
    return note(
        "memorized" if better else "not-learned", rival=f"always giving the {guess} ({risk})"
    )


def _roles_better_than(trivial: float, selection: Selection) -> Iterator[Role]:
    """Yield the participants' roles in which the model's risk is clearly below `trivial`."""
    risks = risks_of(selection).risk
    for role in (Role.TRAIN, Role.VAL):
        risk, se = risks[RISKS[role]].value, risks[RISKS[role]].se or 0
        if selection.has_records:  # few runs measure their own spread badly, and one not at all
            first = next(run for run in selection.runs if role in run.table.role)
            losses = selection.losses(first)[first.table.role == role]
            se = max(
                se, float(losses.std(dtype=float)) / (len(losses) * len(selection.runs)) ** 0.5
            )
        if risk is not None and risk < trivial - max(ERRORS * se, SHARE * trivial):
            yield role


def _training_change(selection: Selection) -> tuple[float, float]:
    """Return the training loss on the training records, untrained and now, or NaN if unknown."""
    if selection.facts.trivial or not all(run.untrained for run in selection.runs):
        return np.nan, np.nan
    start = float(np.mean([run.untrained for run in selection.runs]))
    return start, selection.training_loss().mean_on_training_records()


def _barely_learned(selection: Selection) -> Note | None:
    """Judge by the untrained model, for users' losses and real nodes have no trivial predictor."""
    (start, end), trained = _training_change(selection), selection.training_loss()
    if not trained.sign * (start - end) < SHARE * abs(start):
        return None
    evidence = (
        f"On its training records the model's {trained.metric.name} is {end:.3g} at round "
        f"{selection.round}, against {start:.3g} untrained."
    )
    return note("undertrained", evidence=evidence)


def _still_learning(selection: Selection, risks: Risks) -> Note | None:
    """Return a note if the held-out risk fell steeply over the last third or so of the rounds.

    It is a warning if the model also has most of its way to go, and the fall exceeds the total gap.
    """
    rounds, last, metric = selection.runs[0].rounds.tolist(), selection.round, selection.metric
    earlier = [round_ for round_ in rounds if last / 2 - 1 < round_ < last]
    if not earlier or last != rounds[-1] or metric.best in TARGETS:
        return None
    then = min(earlier, key=lambda round_: abs(round_ - 2 * last / 3))
    change = (risks - risks_of(replace(selection, round=then))).risk["val"]
    now = risks.risk["val"].value
    if change.value is None or now is None or not (change.low is None or change.excludes_zero):
        return None
    trivial = selection.facts.trivial.get(selection.name, metric.trivial)
    left = abs(1 - now) if metric.best == "highest" and now <= 1 else abs(now)
    lead = None if trivial is None else abs(trivial - now)
    fall = -selection.sign * change.value
    if fall <= (STEEP * left if lead is None else max(STEEP * min(left, lead), SHARE * lead)):
        return None
    evidence = (
        f"The model is still learning: from round {then} to {last} its {metric.name} on held-out "
        "records improved steeply."
    )
    gaps = risks.gap["total"].value or risks.gap["out_of_sample"].value or 0
    is_early = (lead is None or lead < left) and fall > gaps
    return note("undertrained" if is_early else "still-learning", evidence=evidence)


def trivial_risks(selection: Selection) -> tuple[float | None, Floats | None]:
    """Return the trivial predictor's held-out risk and, with a pool and labels, each client's."""
    facts, of_records = selection.facts, selection.metric.of_records
    if selection.squared:
        (risk, by_client), link = trivial_risks(selection.squared[0]), selection.squared[1]
        return risk and float(link(np.array(risk))), None if by_client is None else link(by_client)
    runs = selection.runs[: facts.design.block or None]  # one block has every record in every role
    known = [
        run.labels for run in runs[: facts.design.block or MOST_RUNS] if run.labels is not None
    ]
    if not known or selection.is_users or selection.metric.of_groups:
        return facts.trivial.get(selection.name, selection.metric.trivial), None
    guess = trivial_scores(np.concatenate(known), selection.task, len(facts.classes or ()))
    if selection.name == "absolute":
        guess = np.median(np.concatenate(known), axis=0)

    def guessed(run: Run) -> Run:
        assert run.labels is not None
        scores = np.broadcast_to(guess, (len(run.labels), len(guess)))
        losses = {selection.loss: of_records(scores, run.labels)[None]} if of_records else {}
        return replace(run, rounds=np.array([selection.round]), losses=losses, scores=scores[None])

    constant = replace(selection, runs=list(map(guessed, runs)))
    risk = risks_of(constant).risk["val"].value
    if not facts.pool:
        return risk, None
    val, unseen = constant.sums.of_pool(len(facts.pool)).T[Role.VAL :]
    return risk, np.where(np.isnan(unseen), val, unseen)


def with_direction_checked(selection: Selection, ledger: Ledger) -> Selection:
    """Refuse a loss that behaves as a score. An older ledger cannot declare one, so it is null."""
    if not (evidence := evidence_of_score(selection)):
        return selection
    name = selection.name
    if ledger.manifest.format == FORMAT:
        raise undeclared_scores([name], evidence)
    reason = f"`{name}` {evidence}, and evaluate.higher_is_better does not name it"
    return replace(selection, runs=[], invalid=reason)
