"""Any Flower strategy as one run's aggregator.

The strategy sees a grid of its round's clients and writes its usual messages. Those become tasks,
and the updates come back to it as the replies of a quickstart client.
"""

import gc
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedcmi_flwr.errors import RunError, blaming
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.designs import Assignment
from fedcmi_flwr.strategies.fedavg import FedAvg, select_clients, weighted_mean
from fedcmi_flwr.strategies.flower_checks import layers, make_strategy, remarks_on
from fedcmi_flwr.strategies.flower_state import StrategyCodec
from fedcmi_flwr.strategies.interface import State, Task, Update
from fedcmi_flwr.study.callables import callable_digest
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer
from fedcmi_flwr.wire.internals import FIRST_NODE, StandInGrid
from fedcmi_flwr.wire.requests import Vector

UNEVEN = Remark(
    "strategy-sends-different-weights",
    "The strategy sends its clients different weights, but every client is scored on the weights "
    "that aggregate_train returns. To score each on its own, use model.personal or evaluate.adapt.",
)
LONGEST_WAIT = 3.0  # seconds
MOST_POLLS = 10**5


class FlowerAggregator(FedAvg):
    """The strategy gets the shared trainable parameters. Buffers pass it by, and are averaged."""

    def __init__(
        self,
        assignment: Assignment,
        study: Study,
        shapes: Mapping[str, tuple[int, ...]],
        reads: frozenset[str] | None,
        code: Mapping[str, Code],
    ) -> None:
        super().__init__(assignment)
        self._study, self._shapes, self._reads = study, shapes, reads
        self._ends = np.cumsum([0, *map(math.prod, shapes.values())])
        with seeded(integer(study.seed, Purpose.STRATEGY, assignment.draw)):
            self.strategy = make_strategy(study, code, len(select_clients(study, assignment, 1)))
        self._has_moved = False  # whether the strategy has given weights in any round
        self._config = ConfigRecord({"lr": study.train.lr})
        self._codec, self._globals = StrategyCodec(self.strategy), self._hash_globals()
        self._sent: dict[int, tuple[Message, Task]] | None = None  # this round's, by client

    @property
    def is_stuck(self) -> bool:
        """Whether Flower's code has given no weights so far. A user's may give them later."""
        modules = [layer.aggregate_train.__module__ for layer in layers(self.strategy)]
        return not self._has_moved and all(module.startswith("flwr.") for module in modules)

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        if self._sent is None and state.server:  # the run is resumed
            self.strategy, self._config, self._has_moved = self._codec.from_arrays(state.server)
        nodes, self._sent = [FIRST_NODE + client for client in clients], {}
        tasks: dict[tuple[int, str], Task] = {}
        with self._calling("configure_train", state.round):
            given = state.round, self._to_record(state.weights), self._config, _RoundGrid(nodes)
            messages = list(self.strategy.configure_train(*given))
            by_client = {sent.metadata.dst_node_id - FIRST_NODE: sent for sent in messages}
            if len(by_client) < len(messages) or not by_client.keys() <= set(clients):
                raise ValueError("it must send at most one message to each node of the grid")
            for client, message in sorted(by_client.items()):
                record, config = self._read(message, state.round)
                # Most strategies send everyone the same record and config, which then travel once.
                key = id(record), json.dumps(config, default=repr)
                if key not in tasks:
                    weights = self._to_vector(record, state.weights[self._ends[-1] :])
                    tasks[key] = Task([], weights, config, reduce="each")
                tasks[key].clients.append(client)
                self._sent[client] = message, tasks[key]
        return list(tasks.values())

    def aggregate(self, state: State, updates: Sequence[Update]) -> State:
        assert self._sent is not None
        replies = [self._reply(*self._sent[update.clients[0]], update) for update in updates]
        buffers, warnings = state.weights[self._ends[-1] :], list(state.warnings)
        if updates:
            moves = [replace(update, delta=update.delta[self._ends[-1] :]) for update in updates]
            buffers = buffers + weighted_mean(moves)
            warnings += remarks_on(self.strategy, len(updates))
        tasks = list(dict.fromkeys(task for _, task in self._sent.values()))
        if any(not np.array_equal(task.weights, tasks[0].weights) for task in tasks[1:]):
            warnings.append(UNEVEN)
        with self._calling("aggregate_train", state.round):
            record, _ = self.strategy.aggregate_train(state.round, replies)
            weights = state.weights if record is None else self._to_vector(record, buffers)
        self._has_moved |= record is not None
        server = self._codec.to_arrays((self.strategy, self._config, self._has_moved))
        warnings = list(dict.fromkeys(warnings))
        return replace(state, weights=weights, server=server, warnings=tuple(warnings))

    def configure_evaluate(self, state: State) -> Sequence[Task]:
        if state.round == self._study.train.rounds and not self._has_moved:
            raise RunError(
                f"strategy.name: {self._study.strategy.name} gave no weights in any round, perhaps "
                "for too few clients"
            )
        return super().configure_evaluate(state)

    def _read(self, message: Message, round_: int) -> tuple[ArrayRecord, dict[str, Any]]:
        """Return a message's weights and config. Refuse config that would have no effect."""
        records = list(message.content.array_records.values())
        if len(records) != 1:
            raise ValueError(
                f"a message has one ArrayRecord, not {len(records)}. Further arrays travel "
                "through a training function's `send` and `received`"
            )
        config = {k: v for part in message.content.config_records.values() for k, v in part.items()}
        neutral = {"lr": self._study.train.lr, "server-round": round_, "proximal-mu": 0}
        for key, value in config.items():
            if self._reads is not None and key not in self._reads and value != neutral.get(key):
                raise RunError(
                    f"strategy.name: {self._study.strategy.name} sends `{key}`, which no client "
                    "reads, so it would have no effect. A training function of yours, named by "
                    "method.name, can read it from its argument `config`."
                )
        return records[0], config

    def _reply(self, message: Message, task: Task, update: Update) -> Message:
        # A loss gets no noise, so under privacy the weights must not depend on it.
        loss = update.loss if self._study.privacy.level == "none" else 1.0
        metrics = MetricRecord({"num-examples": update.num_examples, "train_loss": loss})
        (name,) = message.content.array_records
        record = self._to_record(task.weights + update.delta)
        return Message(RecordDict({"metrics": metrics, name: record}), reply_to=message)

    def _to_record(self, vector: Vector) -> ArrayRecord:
        parts = zip(self._shapes.items(), np.split(vector, self._ends[1:]), strict=False)
        return ArrayRecord({name: Array(part.reshape(shape)) for (name, shape), part in parts})

    def _to_vector(self, record: ArrayRecord, buffers: Vector) -> Vector:
        parts = [record[name].numpy().reshape(math.prod(s)) for name, s in self._shapes.items()]
        return np.concatenate([*parts, buffers], dtype=np.float32)

    @contextmanager
    def _calling(self, method: str, round_: int) -> Iterator[None]:
        """Seed one of the strategy's methods, name its failure, and check what it changed."""
        study, name, phase = (
            self._study,
            self._study.strategy.name,
            int(method == "aggregate_train"),
        )
        seed = integer(study.seed, Purpose.STRATEGY, self.assignment.run, round_, phase)
        # QFedAvg collects garbage for every reply, which takes 0.1 s if it has to look at torch.
        gc.collect(1)
        gc.freeze()
        try:
            with blaming(f"strategy {name} failed in {method}", RunError), seeded(seed):
                yield
        finally:
            gc.unfreeze()
        # Any lasting change shows by the last round.
        if round_ in (1, study.train.rounds) and self._hash_globals() != self._globals:
            raise RunError(
                f"strategy.name: {name} changes something outside its instance, "
                "such as a global or a class attribute. All runs share those, so one run would "
                "affect another. Keep it on `self`."
            )

    def _hash_globals(self) -> str:
        """Hash the strategy's classes, with their attributes and the globals that they use."""
        return callable_digest([type(layer) for layer in layers(self.strategy)])


class _RoundGrid(StandInGrid):
    """A round's clients. No other will join, so a strategy that waits for more is stopped."""

    def __init__(self, nodes: list[int]) -> None:
        super().__init__(nodes)
        self._polls, self._clocks = 0, (time.monotonic(), time.thread_time())
        self._sleeps: list[float] = []  # between the latest polls, with no work among them

    def get_node_ids(self) -> Iterable[int]:
        nodes, clocks = list(super().get_node_ids()), (time.monotonic(), time.thread_time())
        passed, worked = (now - then for now, then in zip(clocks, self._clocks, strict=True))
        self._sleeps = [*self._sleeps, passed] if worked < passed / 10 else []
        self._polls, self._clocks = self._polls + 1, clocks
        is_waiting = len(self._sleeps) >= 3 and sum(self._sleeps) >= LONGEST_WAIT
        if is_waiting or self._polls > MOST_POLLS + 10 * len(nodes):
            raise TimeoutError(
                f"it waits for more nodes, but a round has {len(nodes)} clients and no other will "
                "join. Let it ask for fewer, or raise population.clients"
            )
        return nodes
