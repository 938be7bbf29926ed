"""Which of a point's runs count, and which of their losses."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis.metrics import METRICS, Metric, Task, Terms
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Facts, Ledger, Role, Run, Supersample, supersample
from fedcmi_flwr.remarks import Remark

SHARED = "shared."  # starts the name of a loss's twin, which is the shared model's
OUR_LOSSES = {"error": "0-1 error", "cross_entropy": "cross-entropy", "squared": "squared error"}


@dataclass(frozen=True)
class Selection:
    """One point's usable runs, with the loss and the round that were asked for."""

    study: dict[str, Any]  # for arrays from elsewhere, only the population's sizes
    facts: Facts
    loss: str  # as it is stored, or one of `METRICS`
    round: int
    # They hold `loss`, and what it is shown beside or judged by. There are none if the point is
    # invalid or any run diverged, so that no number comes from it.
    runs: list[Run]
    diverged: list[Run] = field(default_factory=list)
    unfinished: int = 0
    warnings: list[Remark | str] = field(default_factory=list)  # of every finished run
    invalid: str = ""  # why none of its losses can be trusted
    has_fair_bits: bool = True  # as V and U always are in a ledger

    @property
    def is_ledger(self) -> bool:
        return "design" in self.study

    @property
    def is_default(self) -> bool:
        """Whether it is the study's first loss, at the last round."""
        last = dig(self.study, "train.rounds")
        return (self.loss, self.round) == (next(iter(self.facts.losses)), last)

    @property
    def unit(self) -> NDArray[np.int64]:
        """For each run, the unit that is independent of the others."""
        alone = self.facts.design.unit == "run"
        return np.array([run.index if alone else run.draw for run in self.runs], dtype=np.int64)

    @property
    def whole_pool(self) -> bool:
        """Whether every run holds the same clients, at their own sizes."""
        return bool(self.facts.pool) and not self.facts.design.supersample

    @property
    def has_supersample(self) -> bool:
        """Whether there is a loss for each place of a supersample."""
        return self.facts.design.supersample and self.is_mean and not self.facts.alone

    @property
    def metric(self) -> Metric | None:
        """What gives the loss from the stored scores, if it is not stored itself."""
        return None if self.loss in self.facts.losses else METRICS[self.loss]

    @property
    def is_mean(self) -> bool:
        """Whether each record has a loss of its own, which AUC does not give it."""
        return not (self.metric and self.metric.terms)

    @property
    def best(self) -> str:
        """Which value of the loss is best: the "lowest", the "highest" or "zero"."""
        if self.metric:
            return self.metric.best
        return "highest" if _rises(self.study, self.loss.removeprefix(self.prefix)) else "lowest"

    @property
    def has_undeclared_direction(self) -> bool:
        """Whether the losses are a user's, who has not said in which of them higher is better."""
        return bool(self.own_losses) and dig(self.study, "evaluate.higher_is_better") is None

    @property
    def sign(self) -> int:
        """What makes a positive gap the worse one."""
        return -1 if self.best == "highest" else 1

    @property
    def task(self) -> Task:
        """What stored scores are of."""
        if self.facts.classes:
            return "two classes" if len(self.facts.classes) == 2 else "classes"
        return "multi-label" if dig(self.study, "data.task") == "multi-label" else "regression"

    @property
    def prefix(self) -> str:
        """What marks the loss as a twin, or nothing."""
        twins = (SHARED + name for name in self.facts.losses)
        return SHARED if self.facts.scored != "shared" and self.loss in twins else ""

    @property
    def scored(self) -> str:
        """The model whose loss this is."""
        return "shared" if self.prefix else self.facts.scored

    @property
    def own_losses(self) -> str | None:
        """The user's function that gave the losses. Then their names mean nothing to us."""
        return dig(self.study, "model.losses")

    @property
    def loss_name(self) -> str:
        """The loss in words, whichever model it is of."""
        if self.metric:
            return self.metric.name
        name = self.loss.removeprefix(self.prefix)
        return name if self.own_losses else OUR_LOSSES.get(name, name)

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and highest that the loss can be, which may be infinite."""
        low, high = self.metric.ranges[self.task] if self.metric else self.facts.losses[self.loss]
        return -np.inf if low is None else low, np.inf if high is None else high

    @property
    def loss_range(self) -> tuple[float, float] | None:
        return self.ends if np.isfinite(self.ends).all() else None

    def losses(self, run: Run) -> NDArray[Any]:
        return run.at(self.loss, self.round)

    def terms(self, run: Run, rows: NDArray[np.bool_] | slice = slice(None)) -> Terms:
        """Some records' part in their client's metric. They must be all that it has in a role."""
        if not (self.metric and self.metric.terms):
            return Terms(self.losses(run)[rows, None])
        assert run.scores is not None
        assert run.labels is not None
        scores = run.scores[run.rounds.tolist().index(self.round), rows]
        group = run.table.client.astype(np.int64) * len(Role) + self.roles(run)
        return self.metric.terms(scores, run.labels[rows], group[rows])

    def whole_draws(self) -> "Selection":
        """Without the runs of an incomplete pair or block. Part of one would bring back the
        clients' own difficulty, which the rest cancels."""
        design, counts = self.facts.design, Counter(run.draw for run in self.runs)
        size = design.block or 2 * design.paired
        return replace(self, runs=[run for run in self.runs if size in (0, counts[run.draw])])

    def roles(self, run: Run) -> NDArray[np.int8]:
        """Each record's role. Outside a supersample, all that an unseen client has not adapted on
        is held out."""
        if self.facts.design.supersample or self.facts.scored == "adapted":
            return run.table.role
        return np.minimum(run.table.role, np.int8(Role.UNSEEN))

    def supersample(self) -> Supersample:
        return supersample(self.runs, self.study["population"]["clients"], self.loss, self.round)


def record_names(run: Run) -> NDArray[np.int64]:
    """A number for each record. On real nodes `record` alone is not one."""
    return run.table.client.astype(np.int64) << 32 | run.table.record


def select(ledger: Ledger, point: int, loss: str | None, round_: int | None) -> Selection:
    entry = ledger.manifest.points[point]
    facts, default = entry.facts, next(iter(entry.facts.losses))
    name = default if loss is None else loss
    if name not in facts.losses and facts.scored == "shared":
        name = name.removeprefix(SHARED)  # its shared model is its model
    last = entry.study["train"]["rounds"]
    chosen = Selection(entry.study, facts, name, last if round_ is None else round_, [])
    if name not in facts.losses:
        _check_metric(ledger, chosen, loss)
    needed = {default if chosen.metric else name}
    if chosen.scored != "shared" and not chosen.metric:
        needed.add(SHARED + name)
    if default in facts.trivial:
        needed.add(chosen.prefix + default)
    # Without a trivial predictor, the training loss's fall tells whether the model has learned.
    falling = set() if default in facts.trivial else {chosen.prefix + facts.training_loss}
    finished = [
        _with_metric(_read(ledger, point, index, needed, falling), chosen)
        for index in ledger.finished(point)
    ]
    runs = [run for run in finished if not run.diverged]
    if runs and chosen.round not in runs[0].rounds:
        evaluated = ", ".join(map(str, runs[0].rounds))
        raise InputError(
            f"{ledger.path} has no losses at round {round_}. It has rounds {evaluated}."
        )
    diverged, invalid = [run for run in finished if run.diverged], facts.invalid
    if name == "auc" and any(run.scores is not None and np.isinf(run.scores).any() for run in runs):
        invalid = "an earlier fedcmi stored probabilities that round to 0 or 1, and so tie"
    return replace(
        chosen,
        runs=[] if diverged or invalid else runs,
        diverged=diverged,
        invalid=invalid,
        unfinished=max(entry.runs - len(finished), 0),
        warnings=[text for run in finished for text in run.warnings],
    ).whole_draws()


def _rises(study: dict[str, Any], loss: str) -> bool:
    """Whether the study declares that higher is better in one of its user's losses."""
    return loss in (dig(study, "evaluate.higher_is_better") or ())


def _check_metric(ledger: Ledger, chosen: Selection, asked: str | None) -> None:
    facts, name = chosen.facts, chosen.loss
    fitting = [key for key, metric in METRICS.items() if chosen.task in metric.ranges]
    if name in METRICS and not facts.scores:
        raise InputError(
            f"{ledger.path} stores no scores, which {name} needs. Train with "
            "evaluate.scores = true, in a new ledger."
        )
    if name not in fitting:
        scored = f" Its scores give {', '.join(fitting)}." if facts.scores else ""
        raise InputError(
            f"{ledger.path} has no loss {asked!r}. It stores {', '.join(facts.losses)}.{scored}"
        )


def _with_metric(run: Run, chosen: Selection) -> Run:
    """The run with the metric among its losses. It keeps its scores only if they are needed."""
    metric = chosen.metric
    if metric and metric.of_records and run.scores is not None and run.labels is not None:
        values = np.array([metric.of_records(scores, run.labels) for scores in run.scores])
        values = values.clip(*chosen.ends).astype(np.float32)  # rounding may pass an end
        run = replace(run, losses=run.losses | {chosen.loss: values})
    return replace(run, scores=None) if chosen.is_mean else run


def _read(ledger: Ledger, point: int, index: int, needed: set[str], falling: set[str]) -> Run:
    """A run with only those losses, or as diverged, in which case it keeps its rounds. It keeps
    the `falling` ones too, if it knows where they started.

    A loss can explode without overflowing, and would then pass for an enormous gap.
    """
    entry = ledger.manifest.points[point]
    trained_on = entry.facts.training_loss
    run = ledger.run(point, index)
    stored = run.losses.__getitem__
    # Adapting can hide that the shared model diverged.
    judged = [trained_on]
    if SHARED + trained_on in entry.facts.losses:
        judged.append(SHARED + trained_on)
    if run.untrained and not run.diverged and not _rises(entry.study, trained_on):
        final = max(
            stored(name)[-1, run.table.role == Role.TRAIN].mean(dtype=np.float64) for name in judged
        )
        # As a rise, since an own loss may be negative.
        allowed = (entry.study["train"]["diverged_above"] - 1) * abs(run.untrained)
        if final - run.untrained > allowed:
            reason = f"its training loss rose from {run.untrained:.3g} to {final:.3g}"
            run = replace(run, diverged=reason)
    kept = needed | falling if run.untrained else needed
    return replace(run, losses={} if run.diverged else {name: stored(name) for name in kept})
