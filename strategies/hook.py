"""The server-side hook that gathers per-sample losses, or their sums, and hands over each run."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedcmi_flwr.helpers.nesting import under
from fedcmi_flwr.ledger import Clients, Role, Run, Scores, Table
from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.wire.requests import Arrays, Reply, Request

BY_ROUND = "loss.", "total.", "fourth.", "table."  # the others are the same in every round


@dataclass(frozen=True)
class LossHook:
    """Stacks each evaluation's losses on a run's earlier ones, and saves the run after its last."""

    save: Callable[[int, Run], None]  # gets each run as it ends, with its point
    keep: Callable[[StackedRun], None] = lambda run: None  # gets those whose weights are asked for

    def collect(self, run: StackedRun, round_: int, replied: list[tuple[Request, Reply]]) -> None:
        """Take one evaluation, whose replies cover the scored clients in order."""
        arrays = [reply.arrays for _, reply in replied]
        latest = {name: np.concatenate([part[name] for part in arrays]) for name in arrays[0]}
        varying = [name for name in latest if name.startswith(BY_ROUND)]
        columns = {
            name: np.stack([*run.state.columns.get(name, ()), latest[name]]) for name in varying
        }
        run.state = replace(run.state, columns=columns)
        if round_ < run.study.train.rounds:
            return
        if run.study.evaluate.keeps_weights(run.index):
            self.keep(run)
        scored = [seat for request, _ in replied for seat in request.seats]
        finished = _of_records if run.plan.pool.has_records else _of_sums
        self._finish(run, finished(run, scored, latest | columns))

    def diverged(self, run: StackedRun, reason: str) -> None:
        """End a run without any losses."""
        table, nothing = Table.empty(), np.empty(0, np.int64)
        self._finish(run, Run(run.index, run.assignment.draw, table, nothing, {}, reason))

    def _finish(self, run: StackedRun, ended: Run) -> None:
        untrained = max(run.state.untrained, run.plan.guessing)
        self.save(run.point, replace(ended, untrained=untrained, warnings=run.state.warnings))
        run.state, run.done = replace(run.state, by_seat={}, columns={}, server={}), True


def _of_records(run: StackedRun, scored: list[int], arrays: Arrays) -> Run:
    """Return a run with the scored clients' records, in the roles that V and U give them."""
    assignment, chosen = run.assignment, arrays["chosen"]
    seat = np.repeat(scored, assignment.sizes[scored])
    sizes, trained = assignment.sizes[seat], assignment.trained[seat]
    is_supersample = run.design.facts.supersample and len(scored) == len(assignment)
    place = np.arange(len(seat)) if is_supersample else np.full(len(seat), -1)
    table = Table(
        record=arrays["record"].astype(np.int64),
        client=assignment.clients[seat].astype(np.int32),
        role=Role.of(assignment.takes_part[seat], chosen),
        weight=(sizes / np.where(chosen, trained, sizes - trained)).astype(np.float32),
        place=place.astype(np.int32),
    )
    losses = {name: arrays[f"loss.{name}"] for name in run.plan.ranges}
    rounds, groups = np.array(run.study.evaluated_rounds), under("group.", arrays)
    ended = Run(run.index, assignment.draw, table, rounds, losses, groups=groups)
    if not run.study.evaluate.scores:
        return ended
    return replace(ended, scores=arrays["loss.scores"], labels=arrays["loss.labels"][-1])


def _of_sums(run: StackedRun, scored: list[int], arrays: Arrays) -> Run:
    """Return a run of each client's sums, which come for its selected and its other records."""
    assignment, study = run.assignment, run.study
    sizes, trained = assignment.sizes[scored], assignment.trained[scored]
    # Outside a supersample, an unseen client is scored on all that it has not adapted on.
    has_spare = run.design.facts.supersample or study.scored == "adapted"
    as_participant, as_unseen = [[1, 0, 0], [0, 1, 0]], [[0, 0, int(not has_spare)], [0, 0, 1]]
    roles = np.where(assignment.takes_part[scored, None, None], as_participant, as_unseen)

    def by_role(values: np.ndarray) -> np.ndarray:
        return (values[..., None] * roles).sum(axis=-2)

    counts, sums = by_role(np.column_stack([trained, sizes - trained])), {}
    for name, totals in under("total.", arrays).items():
        extra = {"fourth": by_role(arrays[f"fourth.{name}"])}
        if name in run.plan.grids:
            extra |= {"table": arrays[f"table.{name}"], "grid": np.array(run.plan.grids[name])}
        sums[name] = Scores(by_role(totals), np.tile(counts, (len(totals), 1, 1)), extra)
    clients = Clients(assignment.clients[scored], sizes, counts)
    return Run.of_sums(run.index, assignment.draw, study.evaluated_rounds, clients, sums)
