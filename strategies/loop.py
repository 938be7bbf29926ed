"""The one loop of stacks and rounds. Unlike `Strategy.start`, it can stop and go on later."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from fedcmi_flwr.errors import RunError, explain
from fedcmi_flwr.helpers.machine import lacks_memory
from fedcmi_flwr.ledger import Checkpoint, LedgerWriter, Run
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.strategies.checkpoints import capture, next_checkpoint, restore
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.kept_weights import model_arrays
from fedcmi_flwr.strategies.rounds import Connection, Rounds
from fedcmi_flwr.strategies.stack import (
    PointPlan,
    RunId,
    StackedRun,
    less_memory,
    stack_bytes,
    stacks,
    start_stack,
)
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener


def train(
    job: Job,
    points: Sequence[PointPlan],
    ledger: LedgerWriter,
    connection: Connection,
    runs: Sequence[RunId],
    progress: Callable[[dict[RunId, float], str], None],
    listener: Listener,
) -> None:
    """Train the runs into the ledger, stack by stack, with smaller stacks if memory runs out.

    After each round, `progress` gets the share that is done of each of the stack's runs.
    """
    waiting, warned = dict.fromkeys(runs), set[Remark]()
    budget, is_first = job.options.memory * 2**30, True

    def save(point: int, run: Run) -> None:
        ledger.save_run(point, run)
        waiting.pop((point, run.index), None)

    def keep(run: StackedRun) -> None:
        ledger.save_model(run.point, run.index, model_arrays(run, job.code))

    def play(members: list[RunId], checkpoint: Checkpoint | None) -> None:
        stack = start_stack(points, members, job.code)
        rounds = Rounds(stack, connection, LossHook(save, keep))
        for round_ in _play(rounds, ledger, checkpoint, job.options.checkpoint_every):
            for warning in {remark for run in stack for remark in run.state.warnings} - warned:
                warned.add(warning)
                listener(Event("note", f"Warning: {warning.text}"))
            shares = [1.0 if run.done else round_ / run.study.train.rounds for run in stack]
            progress(dict(zip(members, shares, strict=True)), f"round {round_}")
        ledger.clear_checkpoint()

    while waiting:
        checkpoint = next_checkpoint(ledger, points, set(waiting), budget)
        members = checkpoint.runs if checkpoint else next(stacks(points, list(waiting), budget))
        if checkpoint and is_first:  # a process that is killed for its memory cannot say so
            advice = less_memory(points, members, job.options.memory)
            text = f"Going on from a checkpoint. If it stopped for lack of memory, {advice}."
            listener(Event("note", text))
        try:
            play(members, checkpoint)
        except (MemoryError, RuntimeError) as error:
            if not lacks_memory(error):
                raise
            if len(members) == 1:
                cause = error if isinstance(error, RunError) else explain(error)
                raise RunError(f"memory ran out, even for a single run: {cause}") from error
            budget = stack_bytes(points, members)  # of which a stack gets half
            text = f"Memory ran out with {len(members):,} runs at once. Going on with half as many."
            listener(Event("note", text))
        checkpoint, is_first = None, False  # freed before the next stack is built
    ledger.clear_checkpoint(parts=True)  # left by a kill just after a stack's last run was written


def _play(
    rounds: Rounds, ledger: LedgerWriter, checkpoint: Checkpoint | None, every: float
) -> Iterator[int]:
    """Play a stack to its end, with a checkpoint `every` so many seconds. Yield each round."""
    stack, round_ = rounds.stack, checkpoint.round if checkpoint else 0
    if checkpoint:
        restore(stack, checkpoint)
    states = [run.state for run in stack]  # as they were after the last whole round

    def save() -> float:
        if all(state.server is not None for state in states):
            ledger.save_checkpoint(capture(stack, states, round_))
            rounds.saved_round = round_
        return time.monotonic()

    saved = time.monotonic() if checkpoint else save()
    while rounds.active:
        try:
            rounds.play(round_ + 1)
        except RunError:
            with suppress(RunError, MemoryError):  # the first error is what matters
                save()
            raise
        states, round_ = [run.state for run in stack], round_ + 1
        yield round_
        if time.monotonic() - saved >= every:
            saved = save()
