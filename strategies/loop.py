"""The loop of rounds for one stack. Unlike `Strategy.start`, it can stop and go on later."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.ledger import Checkpoint
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.strategies.selected import SelectedFedAvg
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.wire.messages import from_array, to_array


@dataclass(frozen=True)
class Rounds:
    grid: Grid
    config: ConfigRecord
    timeout: float | None
    checkpoint_every: float
    after_round: Callable[[list[RunState], int], None]

    def play(
        self, strategy: SelectedFedAvg, arrays: ArrayRecord, checkpoint: Checkpoint | None
    ) -> None:
        """Train a stack to its end, from its checkpoint if it has one."""
        members, ledger = strategy.members, strategy.hook.ledger
        resumable = all(member.aggregator.resumable for member in members)
        round_ = _restore(members, arrays, checkpoint) if checkpoint else 0
        if not checkpoint:  # even an empty one makes a resumed run use the same stack and tiles
            ledger.save_checkpoint(_capture(members, arrays, 0))
        saved = time.monotonic()
        while not all(member.done for member in members):
            try:
                trained = self._round(strategy, arrays, round_ + 1)
            except RunError:
                if resumable:
                    with suppress(RunError):  # a full disk, say: the first error is what matters
                        ledger.save_checkpoint(_capture(members, arrays, round_))
                raise
            arrays, round_ = trained, round_ + 1
            self.after_round(members, round_)
            if resumable and time.monotonic() - saved >= self.checkpoint_every:
                ledger.save_checkpoint(_capture(members, arrays, round_))
                saved = time.monotonic()

    def _round(self, strategy: SelectedFedAvg, arrays: ArrayRecord, round_: int) -> ArrayRecord:
        name = strategy.placement.name
        messages = strategy.configure_train(round_, arrays, self.config, self.grid)
        trained, _ = strategy.aggregate_train(
            round_, exchange(self.grid, messages, name, self.timeout)
        )
        assert trained is not None
        messages = strategy.configure_evaluate(round_, trained, self.config, self.grid)
        strategy.aggregate_evaluate(round_, exchange(self.grid, messages, name, self.timeout))
        return trained


def _capture(members: list[RunState], arrays: ArrayRecord, round_: int) -> Checkpoint:
    stored: dict[str, NDArray[Any]] = {}
    for member in members:
        if round_ and not member.done:
            stored[f"{member.key}/weights"] = from_array(arrays[member.key])
            stored[f"{member.key}/untrained"] = np.array(member.untrained_loss)
            # A round that failed half way may have added a row already.
            count = sum(evaluated <= round_ for evaluated in member.study.evaluated_rounds)
            for name, rows in member.losses.items():
                stored[f"{member.key}/loss.{name}"] = np.array(rows[:count])
    return Checkpoint([(member.point, member.run) for member in members], round_, stored)


def _restore(members: list[RunState], arrays: ArrayRecord, checkpoint: Checkpoint) -> int:
    stored = checkpoint.arrays
    for member in members if checkpoint.round else ():
        member.done = f"{member.key}/weights" not in stored
        if not member.done:
            arrays[member.key] = to_array(stored[f"{member.key}/weights"])
            member.untrained_loss = float(stored[f"{member.key}/untrained"])
            for name in member.pool_info.schema.losses:
                member.losses[name] = list(stored.get(f"{member.key}/loss.{name}", ()))
    return checkpoint.round
