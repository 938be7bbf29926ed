"""The server-side hook that gathers per-sample losses and hands over finished runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.ledger import Role, Run, Table
from fedcmi_flwr.strategies.aggregators import Replied
from fedcmi_flwr.strategies.stack import StackedRun


@dataclass(frozen=True)
class LossHook:
    save: Callable[[int, Run], None]  # gets each run as it ends, with its point
    keep: Callable[[StackedRun], None] = lambda run: None  # gets those whose weights are asked for

    def collect(self, run: StackedRun, round_: int, replied: Replied) -> None:
        """Take one evaluation, whose replies cover the run's seats in order."""

        def joined(name: str) -> NDArray[Any]:
            return np.concatenate([reply.arrays[name] for _, reply in replied])

        study, earlier = run.study, run.state.columns
        names = [*run.plan.ranges, *["scores"] * study.evaluate.scores]
        columns = {
            name: np.stack([*earlier.get(name, ()), joined(f"loss.{name}")]) for name in names
        }
        run.state = replace(run.state, columns=columns)
        if round_ < study.train.rounds:
            return
        losses = {name: columns[name] for name in run.plan.ranges}
        table, rounds = _table(run, joined("record")), np.array(study.evaluated_rounds)
        ended = Run(run.index, run.assignment.draw, table, rounds, losses)
        if study.evaluate.scores:
            scores, labels = columns["scores"], joined("loss.labels")
            if run.plan.pool.schema.task == "regression":
                mean, sd = run.plan.description["label_scaling"]
                scores, labels = (mean + sd * own.astype(np.float64) for own in (scores, labels))
            ended = replace(ended, scores=scores, labels=labels)
        if study.evaluate.keeps_weights(run.index):
            self.keep(run)
        self._finish(run, ended)

    def diverged(self, run: StackedRun, reason: str) -> None:
        nothing = np.empty(0, np.int64)
        table = Table(**{name: column[:0] for name, column in vars(_table(run, nothing)).items()})
        self._finish(run, Run(run.index, run.assignment.draw, table, nothing, {}, reason))

    def _finish(self, run: StackedRun, ended: Run) -> None:
        untrained = max(run.state.untrained, run.plan.guessing)
        self.save(run.point, replace(ended, untrained=untrained, warnings=run.state.warnings))
        run.state, run.done = replace(run.state, by_seat={}, columns={}, server={}), True


def _table(run: StackedRun, records: NDArray[Any]) -> Table:
    seats = run.assignment
    chosen = np.concatenate(
        [
            run.design.split(run.study.seed, run.index, seat, size)
            for seat, size in enumerate(seats.sizes.tolist())
        ]
    )
    seat = np.repeat(np.arange(len(seats)), seats.sizes)
    assert (np.bincount(seat, chosen) == seats.trained).all(), "`seats` and `selected` disagree"
    if run.study.train.alone:
        seat, chosen = seat[seats.takes_part[seat]], chosen[seats.takes_part[seat]]
    sizes, trained = seats.sizes[seat], seats.trained[seat]
    is_supersample = run.design.facts.supersample and not run.study.train.alone
    place = np.arange(len(seat)) if is_supersample else np.full(len(seat), -1)
    return Table(
        record=records.astype(np.int64),
        client=seats.clients[seat].astype(np.int32),
        role=Role.of(seats.takes_part[seat], chosen),
        weight=(sizes / np.where(chosen, trained, sizes - trained)).astype(np.float32),
        place=place.astype(np.int32),
    )
