"""The one loop of stacks and rounds. Unlike `Strategy.start`, it can stop and go on later."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.ledger import Checkpoint, Ledger, LedgerWriter
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.kept_weights import model_arrays
from fedcmi_flwr.strategies.placement import Placement
from fedcmi_flwr.strategies.selected import SelectedFedAvg
from fedcmi_flwr.strategies.stack import (
    PointPlan,
    RunId,
    StackedRun,
    capture,
    restore,
    stacks,
    start_stack,
)
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener

# The runs that are still wanted. It is asked again after each stack.
Pending = Callable[[Ledger], list[RunId]]


@dataclass(frozen=True)
class Connection:
    """How the server reaches the nodes."""

    grid: Grid
    placement: Placement
    config: Mapping[str, Any] = field(default_factory=dict)  # goes with every message
    timeout: float | None = None


def train(
    job: Job,
    points: Sequence[PointPlan],
    ledger: LedgerWriter,
    connection: Connection,
    pending: Pending,
    listener: Listener,
) -> None:
    progress = _Progress(points, listener)

    def keep(run: StackedRun) -> None:
        ledger.save_model(run.point, run.index, model_arrays(run, job.code))

    while waiting := pending(ledger):
        checkpoint = ledger.checkpoint()
        runs = (
            checkpoint.members
            if checkpoint
            else next(stacks(points, waiting, job.options.memory * 2**30))
        )
        progress.later = sorted(set(waiting) - set(runs))
        stack = start_stack(points, runs, job.code)
        strategy = SelectedFedAvg(stack, connection.placement, LossHook(ledger.save_run, keep))
        _play(strategy, connection, ledger, checkpoint, job.options.checkpoint_every, progress)
        ledger.clear_checkpoint()
        del stack, strategy, checkpoint  # before the next is built
    ledger.clear_checkpoint()  # left by a kill just after its stack's last run was written


def play_round(strategy: SelectedFedAvg, connection: Connection, round_: int) -> None:
    grid, name, timeout = connection.grid, connection.placement.name, connection.timeout
    given = round_, ArrayRecord(), ConfigRecord(dict(connection.config)), grid
    strategy.aggregate_train(
        round_, exchange(grid, strategy.configure_train(*given), name, timeout)
    )
    strategy.aggregate_evaluate(
        round_, exchange(grid, strategy.configure_evaluate(*given), name, timeout)
    )


def _play(
    strategy: SelectedFedAvg,
    connection: Connection,
    ledger: LedgerWriter,
    checkpoint: Checkpoint | None,
    every: float,
    after_round: Callable[[list[StackedRun], int], None],
) -> None:
    """Train a stack to its end, from its checkpoint if it has one."""
    stack, round_ = strategy.stack, checkpoint.round if checkpoint else 0
    if checkpoint:
        restore(stack, checkpoint)
    states = [run.state for run in stack]

    def save() -> float:
        if all(state.server is not None for state in states):
            ledger.save_checkpoint(capture(stack, states, round_))
        return time.monotonic()

    saved = time.monotonic() if checkpoint else save()
    while strategy.active:
        try:
            play_round(strategy, connection, round_ + 1)
        except RunError:
            with suppress(RunError):  # a full disk, say: the first error is what matters
                save()
            raise
        states, round_ = [run.state for run in stack], round_ + 1
        after_round(stack, round_)
        if time.monotonic() - saved >= every:
            saved = save()


class _Progress:
    """Tells the share of the study that is done, counting a round by its records, and any news."""

    def __init__(self, points: Sequence[PointPlan], listener: Listener) -> None:
        self._listener, self._said = listener, set[str]()
        self._records = [int(sampler(p.study).seats(p.pool, 0).sizes.sum()) for p in points]
        self._work = [
            own * p.study.train.rounds for own, p in zip(self._records, points, strict=True)
        ]
        self._total = sum(own * p.runs for own, p in zip(self._work, points, strict=True))
        self.later: list[RunId] = []

    def __call__(self, stack: list[StackedRun], round_: int) -> None:
        for warning in {text for run in stack for text in run.state.warnings} - self._said:
            self._said.add(warning)
            self._listener(Event("note", f"Warning: {warning}"))
        left = sum(self._work[point] for point, _ in self.later)
        left += sum(
            self._work[r.point] - round_ * self._records[r.point] for r in stack if not r.done
        )
        self._listener(Event("progress", f"round {round_}", max(0.0, 1 - left / self._total)))
