"""The server-side hook that gathers per-sample losses and hands over finished runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.ledger import Role, Run, Table
from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.wire.requests import Reply, Request


@dataclass(frozen=True)
class LossHook:
    """Stacks each evaluation's losses on a run's earlier ones, and saves the run after its last."""

    save: Callable[[int, Run], None]  # gets each run as it ends, with its point
    keep: Callable[[StackedRun], None] = lambda run: None  # gets those whose weights are asked for

    def collect(self, run: StackedRun, round_: int, replied: list[tuple[Request, Reply]]) -> None:
        """Take one evaluation, whose replies cover the scored clients in order."""

        def joined(name: str) -> NDArray[Any]:
            return np.concatenate([reply.arrays[name] for _, reply in replied])

        study, earlier = run.study, run.state.columns
        names = [*run.plan.ranges, "scores"] if study.evaluate.scores else run.plan.ranges
        columns = {
            name: np.stack([*earlier.get(name, ()), joined(f"loss.{name}")]) for name in names
        }
        run.state = replace(run.state, columns=columns)
        if round_ < study.train.rounds:
            return
        scored = [seat for request, _ in replied for seat in request.seats]
        table, rounds = _table(run, scored, joined("record")), np.array(study.evaluated_rounds)
        losses = {name: columns[name] for name in run.plan.ranges}
        ended = Run(run.index, run.assignment.draw, table, rounds, losses)
        if study.evaluate.scores:
            scores, labels = columns["scores"], joined("loss.labels")
            if run.plan.pool.schema.task == "regression":
                mean, sd = run.plan.description["label_scaling"]
                scores, labels = (mean + sd * part.astype(np.float64) for part in (scores, labels))
            ended = replace(ended, scores=scores, labels=labels)
        if study.evaluate.keeps_weights(run.index):
            self.keep(run)
        self._finish(run, ended)

    def diverged(self, run: StackedRun, reason: str) -> None:
        """End a run without any losses."""
        table, nothing = Table.empty(), np.empty(0, np.int64)
        self._finish(run, Run(run.index, run.assignment.draw, table, nothing, {}, reason))

    def _finish(self, run: StackedRun, ended: Run) -> None:
        untrained = max(run.state.untrained, run.plan.guessing)
        self.save(run.point, replace(ended, untrained=untrained, warnings=run.state.warnings))
        run.state, run.done = replace(run.state, by_seat={}, columns={}, server={}), True


def _table(run: StackedRun, scored: list[int], records: NDArray[Any]) -> Table:
    """Return the scored clients' records, with the roles that V and U give them."""
    assignment, design = run.assignment, run.design
    masks = [design.split(run.study.seed, run.index, s, int(assignment.sizes[s])) for s in scored]
    assert [mask.sum() for mask in masks] == assignment.trained[scored].tolist()
    chosen = np.concatenate(masks)
    seat = np.repeat(scored, assignment.sizes[scored])
    sizes, trained = assignment.sizes[seat], assignment.trained[seat]
    is_supersample = design.facts.supersample and len(scored) == len(assignment)
    place = np.arange(len(seat)) if is_supersample else np.full(len(seat), -1)
    return Table(
        record=records.astype(np.int64),
        client=assignment.clients[seat].astype(np.int32),
        role=Role.of(assignment.takes_part[seat], chosen),
        weight=(sizes / np.where(chosen, trained, sizes - trained)).astype(np.float32),
        place=place.astype(np.int32),
    )
