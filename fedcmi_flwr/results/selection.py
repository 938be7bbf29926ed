"""Which of a point's runs count, and which of their losses."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.ledger import Facts, Ledger, Role, Run, Supersample, supersample

SHARED = "shared."  # starts the name of a loss's twin, which is the shared model's
OUR_LOSSES = {"error": "0-1 error", "cross_entropy": "cross-entropy", "squared": "squared error"}


@dataclass(frozen=True)
class Selection:
    """One point's usable runs, with the loss and the round that were asked for."""

    study: dict[str, Any]  # for arrays from elsewhere, only the population's sizes
    facts: Facts
    loss: str  # as it is stored
    round: int
    runs: list[Run]  # they hold `loss`, and what it is shown beside or judged by
    diverged: list[Run] = field(default_factory=list)
    unfinished: int = 0
    warnings: list[str] = field(default_factory=list)  # of every finished run

    @property
    def is_ledger(self) -> bool:
        return "design" in self.study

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
    def prefix(self) -> str:
        """What marks the loss as a twin, or nothing."""
        twins = (SHARED + name for name in self.facts.losses)
        return SHARED * (self.facts.scored != "shared" and self.loss in twins)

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
        name = self.loss.removeprefix(self.prefix)
        return name if self.own_losses else OUR_LOSSES.get(name, name)

    @property
    def loss_range(self) -> tuple[float, float] | None:
        low, high = self.facts.losses[self.loss]
        return None if low is None or high is None else (low, high)

    def losses(self, run: Run) -> NDArray[Any]:
        return run.at(self.loss, self.round)

    def roles(self, run: Run) -> NDArray[np.int8]:
        """Each record's role. Outside a supersample, all that an unseen client has not adapted on
        is held out."""
        if self.facts.design.supersample or self.facts.scored == "adapted":
            return run.table.role
        return np.minimum(run.table.role, np.int8(Role.UNSEEN))

    def supersample(self) -> Supersample:
        return supersample(self.runs, self.study["population"]["clients"], self.loss, self.round)


def select(ledger: Ledger, point: int, loss: str | None, round_: int | None) -> Selection:
    entry = ledger.manifest.points[point]
    facts, default = entry.facts, next(iter(entry.facts.losses))
    name = default if loss is None else loss
    if name not in facts.losses and facts.scored == "shared":
        name = name.removeprefix(SHARED)  # its shared model is its model
    if name not in facts.losses:
        raise InputError(
            f"{ledger.path} has no loss {loss!r}. It stores {', '.join(facts.losses)}."
        )
    last = entry.study["train"]["rounds"]
    chosen = Selection(entry.study, facts, name, last if round_ is None else round_, [])
    needed = {name}
    if chosen.scored != "shared":
        needed.add(SHARED + name)
    if default in facts.trivial:
        needed.add(chosen.prefix + default)
    finished = [_read(ledger, point, index, needed) for index in ledger.finished(point)]
    runs = [run for run in finished if not run.diverged]
    if facts.design.paired:
        # Half a pair would bring back the clients' own difficulty, which the other half cancels.
        halves = Counter(run.draw for run in runs)
        runs = [run for run in runs if halves[run.draw] == 2]
    if runs and chosen.round not in runs[0].rounds:
        evaluated = ", ".join(map(str, runs[0].rounds))
        raise InputError(
            f"{ledger.path} has no losses at round {round_}. It has rounds {evaluated}."
        )
    return replace(
        chosen,
        runs=runs,
        diverged=[run for run in finished if run.diverged],
        unfinished=max(entry.runs - len(finished), 0),
        warnings=[text for run in finished for text in run.warnings],
    )


def _read(ledger: Ledger, point: int, index: int, needed: set[str]) -> Run:
    """A run with only those losses, or as diverged, in which case it keeps its rounds.

    A loss can explode without overflowing, and would then pass for an enormous gap.
    """
    entry = ledger.manifest.points[point]
    trained_on = entry.facts.training_loss
    # Each read unpacks the run's table again, so all the losses are read in one.
    everything = {*needed, trained_on} == set(entry.facts.losses)
    run = ledger.run(point, index, loss=None if everything else min(needed))

    def stored(name: str) -> NDArray[Any]:
        return (run if name in run.losses else ledger.run(point, index, loss=name)).losses[name]

    if run.untrained and not run.diverged:
        final = stored(trained_on)[-1, run.table.role == Role.TRAIN].mean(dtype=np.float64)
        # As a rise, since an own loss may be negative.
        allowed = (entry.study["train"]["diverged_above"] - 1) * abs(run.untrained)
        if final - run.untrained > allowed:
            reason = f"its training loss rose from {run.untrained:.3g} to {final:.3g}"
            run = replace(run, diverged=reason)
    return replace(run, losses={} if run.diverged else {name: stored(name) for name in needed})
