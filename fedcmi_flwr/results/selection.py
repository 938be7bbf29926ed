"""Which of a point's runs count, and which of their losses."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Ledger, PointEntry, Role, Run, Supersample, supersample


@dataclass(frozen=True)
class Selection:
    """One point's usable runs, with the loss and the round that were asked for."""

    index: int
    settings: dict[str, Any]  # its value for every key that any sweep varies
    design: str | None  # None for arrays from elsewhere
    population: dict[str, Any]
    facts: Facts
    loss: str
    round: int
    runs: list[Run]
    diverged: list[Run]
    unfinished: int

    @property
    def unit(self) -> NDArray[np.int64]:
        """For each run, the unit that is independent of the others."""
        alone = self.design in ("split", "audit")  # an audit's runs are, given its one draw
        return np.array([run.index if alone else run.draw for run in self.runs], dtype=np.int64)

    @property
    def loss_range(self) -> tuple[float, float] | None:
        low, high = self.facts.losses[self.loss]
        return None if low is None or high is None else (low, high)

    def losses(self, run: Run) -> NDArray[Any]:
        return run.at(self.loss, self.round)

    def supersample(self) -> Supersample:
        return supersample(self.runs, self.population["clients"], self.loss, self.round)


def select(ledger: Ledger, point: int, loss: str | None, round_: int | None) -> Selection:
    entry = ledger.manifest.points[point]
    stored = list(entry.facts.losses)
    if loss is not None and loss not in stored:
        raise InputError(f"{ledger.path} has no loss {loss!r}. It stores {', '.join(stored)}.")
    finished = [
        _judged(ledger.run(point, index), entry, loss or stored[0])
        for index in ledger.finished(point)
    ]
    design = entry.study["design"]["kind"]
    runs = [run for run in finished if not run.diverged]
    if design == "mirror":
        # Half a pair would bring back the clients' own difficulty, which the other half cancels.
        halves = Counter(run.draw for run in runs)
        runs = [run for run in runs if halves[run.draw] == 2]
    if runs and round_ is not None and round_ not in runs[0].rounds:
        evaluated = ", ".join(map(str, runs[0].rounds))
        raise InputError(
            f"{ledger.path} has no losses at round {round_}. It has rounds {evaluated}."
        )
    return Selection(
        index=point,
        settings=entry.settings,
        design=design,
        population=entry.study["population"],
        facts=entry.facts,
        loss=loss or stored[0],
        round=entry.study["train"]["rounds"] if round_ is None else round_,
        runs=runs,
        diverged=[run for run in finished if run.diverged],
        unfinished=max(entry.runs - len(finished), 0),
    )


def _judged(run: Run, entry: PointEntry, loss: str) -> Run:
    """The run with that loss alone, or as diverged.

    A loss can explode without overflowing, and would then pass for an enormous gap.
    """
    if run.diverged:
        return run
    last = run.losses[entry.facts.training_loss][-1]
    final = float(last[run.table.role == Role.TRAIN].mean(dtype=np.float64))
    if final > entry.study["train"]["diverged_above"] * run.untrained > 0:
        reason = f"its training loss rose from {run.untrained:.3g} to {final:.3g}"
        return replace(run, losses={}, diverged=reason)
    return replace(run, losses={loss: run.losses[loss]})
