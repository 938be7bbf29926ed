"""The one loop of stacks and rounds. Unlike `Strategy.start`, it can stop and go on later."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid

from fedcmi_flwr.errors import RunError, explain
from fedcmi_flwr.helpers.machine import lacks_memory
from fedcmi_flwr.ledger import Checkpoint, Ledger, LedgerWriter
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.kept_weights import model_arrays
from fedcmi_flwr.strategies.memory import divided, less_memory
from fedcmi_flwr.strategies.placement import Placement
from fedcmi_flwr.strategies.selected import SelectedFedAvg
from fedcmi_flwr.strategies.stack import (
    PointPlan,
    RunId,
    StackedRun,
    capture,
    restore,
    stack_bytes,
    stacks,
    start_stack,
)
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener

# The runs that are still wanted. It is asked again after each stack.
Pending = Callable[[LedgerWriter], list[RunId]]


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
    progress, memory = _Progress(points, ledger, listener), job.options.memory
    budget, is_first = memory * 2**30, True

    def keep(run: StackedRun) -> None:
        ledger.save_model(run.point, run.index, model_arrays(run, job.code))

    def play(runs: list[RunId], checkpoint: Checkpoint | None) -> None:
        stack = start_stack(points, runs, job.code)
        strategy = SelectedFedAvg(stack, connection.placement, LossHook(ledger.save_run, keep))
        _play(strategy, connection, ledger, checkpoint, job.options.checkpoint_every, progress)
        ledger.clear_checkpoint()

    while waiting := pending(ledger):
        checkpoint = _checkpoint(ledger, points, set(waiting), budget)
        runs = checkpoint.runs if checkpoint else next(stacks(points, waiting, budget))
        if checkpoint and is_first:  # a process that is killed for its memory cannot say so
            advice = f"If it stopped for lack of memory, {less_memory(points, runs, memory)}."
            listener(Event("note", f"Going on from a checkpoint. {advice}"))
        progress.expect(set(waiting) - set(runs))
        try:
            play(runs, checkpoint)
        except (MemoryError, RuntimeError) as error:
            if not lacks_memory(error):
                raise
            if len(runs) == 1:
                cause = error if isinstance(error, RunError) else explain(error)
                raise RunError(f"memory ran out, even for a single run: {cause}") from error
            budget = stack_bytes(points, runs)  # of which a stack gets half
            text = f"Memory ran out with {len(runs):,} runs at once. Going on with half as many."
            listener(Event("note", text))
        checkpoint, is_first = None, False  # freed before the next stack is built
    ledger.clear_checkpoint(parts=True)  # left by a kill just after a stack's last run was written
    progress.end()


def _checkpoint(
    ledger: LedgerWriter, points: Sequence[PointPlan], waiting: set[RunId], budget: float
) -> Checkpoint | None:
    """The one to go on from. It stays whole if it can, since that repeats a study to the bit."""
    while checkpoint := ledger.checkpoint():
        runs = checkpoint.runs
        wanted = [run for run in runs if run in waiting or ledger.run_file(*run).is_file()]
        fits = len(runs) == 1 or stack_bytes(points, runs) <= budget / 2
        if fits and wanted == runs and waiting.intersection(runs):
            return checkpoint
        groups = stacks(points, [run for run in runs if run in waiting], budget)
        ledger.replace_checkpoint(divided(checkpoint, list(groups)))
    return None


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
            with suppress(RunError, MemoryError):  # the first error is what matters
                save()
            raise
        states, round_ = [run.state for run in stack], round_ + 1
        after_round(stack, round_)
        if time.monotonic() - saved >= every:
            saved = save()


class _Progress:
    """Tells the share of the study that is done, counting a round by its records, and any news.

    Until a point with a margin stops, it counts as going on to its cap. So the share only rises.
    """

    def __init__(self, points: Sequence[PointPlan], ledger: Ledger, listener: Listener) -> None:
        self._ledger, self._listener = ledger, listener
        self._said = {text for entry in ledger.manifest.points for text in entry.facts.warnings}
        self._records = [int(design_of(p.study).assign(p.pool, 0).sizes.sum()) for p in points]
        self._work = [
            own * p.study.train.rounds for own, p in zip(self._records, points, strict=True)
        ]
        self._total = sum(own * p.runs for own, p in zip(self._work, points, strict=True))
        self._points, self._later, self._share = points, 0, 1.0

    def expect(self, later: set[RunId]) -> None:
        """Take note of the runs that wait for later stacks, and of those that a look may add."""
        self._later = sum(self._work[point] for point, _ in later)
        for work, point, entry in zip(
            self._work, self._points, self._ledger.manifest.points, strict=True
        ):
            if point.study.design.margin and not entry.stopped:
                self._later += work * max(point.runs - entry.runs, 0)

    def end(self) -> None:
        if self._share < 1:
            self._listener(Event("progress", "done", 1.0))

    def __call__(self, stack: list[StackedRun], round_: int) -> None:
        for warning in {text for run in stack for text in run.state.warnings} - self._said:
            self._said.add(warning)
            self._listener(Event("note", f"Warning: {warning.text}"))
        left = self._later + sum(
            self._work[r.point] - round_ * self._records[r.point] for r in stack if not r.done
        )
        self._share = max(0.0, 1 - left / self._total)
        self._listener(Event("progress", f"round {round_}", self._share))
