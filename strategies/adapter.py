"""Any Flower strategy as one run's aggregator.

The strategy sees a grid of its run's clients and writes its usual messages. Those become requests
in the stack's exchange, and the replies come back to it as those of a quickstart client.
"""

import gc
import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedcmi_flwr.errors import RunError, blaming
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.designs import Assignment
from fedcmi_flwr.strategies.aggregators import Aggregator, Replied, mean_update
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.flower_strategies import (
    layers,
    make_strategy,
    miscounts,
    warnings_about,
)
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.strategies.strategy_state import Keepable
from fedcmi_flwr.study.callables import callable_digest
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer
from fedcmi_flwr.wire.internals import FIRST_NODE, StandInGrid
from fedcmi_flwr.wire.requests import Request, Vector

UNEVEN = Remark(
    "strategy-sends-different-weights",
    "The strategy sends its clients different weights, but every client is scored on the weights "
    "that aggregate_train returns. To score each on its own, use model.personal or evaluate.adapt.",
)
LONGEST_WAIT, MOST_POLLS = 3.0, 10**5  # the first in seconds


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


class StrategyAdapter(Aggregator):
    """The strategy gets the shared trainable parameters. Buffers pass it by, and are averaged."""

    def __init__(
        self,
        study: Study,
        seats: Assignment,
        shapes: Mapping[str, tuple[int, ...]],
        reads: frozenset[str] | None,
        code: Mapping[str, Code],
    ) -> None:
        self._study, self._seats, self._shapes, self._reads = study, seats, shapes, reads
        self._trainable = sum(math.prod(shape) for shape in shapes.values())
        with seeded(integer(study.seed, Purpose.STRATEGY, seats.draw)):
            strategy = make_strategy(study, code, len(select_clients(study, seats, 1)))
        config = ConfigRecord({"lr": study.train.lr})
        self._kept: dict[str, Any] = {"strategy": strategy, "config": config, "has_moved": False}
        self._keepable = Keepable(strategy)
        self._warnings = dict.fromkeys(warnings_about(strategy))
        self._sent: dict[int, Message] = {}
        self._outside = self._outside_digest()

    def requests(self, plain: Request) -> list[Request]:
        self._plain = plain
        grid = _RoundGrid([FIRST_NODE + seat for seat in plain.seats])
        with self._calling("configure_train", 0):
            given = plain.round, self._record(plain.weights), self._kept["config"], grid
            sent = list(self._kept["strategy"].configure_train(*given))
            self._sent = {message.metadata.dst_node_id - FIRST_NODE: message for message in sent}
            if len(self._sent) < len(sent) or not self._sent.keys() <= set(plain.seats):
                raise ValueError("it must send at most one message to each node of the grid")
            # Most strategies send everyone the same record and config, which then travel once.
            seats, contents = defaultdict(list), {}
            for seat, message in sorted(self._sent.items()):
                record, config = self._content(message)
                key = id(record), json.dumps(config, default=repr)
                seats[key].append(seat)
                contents[key] = record, config
            requests = []
            for key, (record, config) in contents.items():
                weights = self._vector(record, plain.weights[self._trainable :])
                shared = {**plain.shared, "weights": weights}
                requests.append(
                    replace(plain, seats=seats[key], shared=shared, config=config, reduce="each")
                )
        if any(not np.array_equal(own.weights, requests[0].weights) for own in requests[1:]):
            self._warnings[UNEVEN] = None
        return requests

    @property
    def has_moved(self) -> bool:
        """Whether the strategy has given weights in any round."""
        return bool(self._kept["has_moved"])

    def aggregate(self, state: RunState, replied: Replied) -> Vector:
        """The next weights, which are the last ones if the strategy gives none."""
        messages = [message for _, message in sorted(self._replies(replied))]
        buffers = state.weights[self._trainable :]
        if replied:
            buffers = buffers + mean_update(self._seats, replied, self._trainable)
            self._warnings |= dict.fromkeys(miscounts(self._kept["strategy"], len(messages)))
        with self._calling("aggregate_train", 1):
            arrays, _ = self._kept["strategy"].aggregate_train(self._plain.round, messages)
            self._kept["has_moved"] |= arrays is not None
            return state.weights if arrays is None else self._vector(arrays, buffers)

    def combine(self, state: RunState, replied: Replied) -> RunState:
        weights = self.aggregate(state, replied)
        if self._plain.round == self._study.train.rounds and not self.has_moved:
            raise RunError(
                f"strategy {self._study.strategy.name} gave no weights in any round, perhaps for "
                "too few clients"
            )
        server = self._keepable.to_arrays(self._kept)
        return replace(state, weights=weights, server=server, warnings=tuple(self._warnings))

    def restore(self, state: RunState) -> None:
        self._kept = self._keepable.from_arrays(state.server or {})
        self._warnings = dict.fromkeys(state.warnings)

    def _content(self, message: Message) -> tuple[ArrayRecord, dict[str, Any]]:
        records, usual = list(message.content.array_records.values()), self._plain.config
        if len(records) != 1:
            raise ValueError(
                f"a message has one ArrayRecord, not {len(records)}. Further arrays travel "
                "through a training function's `send` and `received`"
            )
        config = dict(usual)
        for own in message.content.config_records.values():
            config.update(own)
        neutral = {**usual, "proximal-mu": 0}
        for key, value in config.items() if self._reads is not None else ():
            if key not in (self._reads or ()) and value != neutral.get(key):
                raise RunError(
                    f"strategy.name: {self._study.strategy.name} sends `{key}`, which no client "
                    "reads, so it would have no effect. A training function of yours, named by "
                    "method.name, can read it from its argument `config`."
                )
        return records[0], config

    def _replies(self, replied: Replied) -> Iterable[tuple[int, Message]]:
        for request, reply in replied:
            rows = zip(request.seats, reply.arrays["update"], reply.arrays["loss"], strict=True)
            for seat, update, loss in rows:
                sent = self._sent[seat]
                metrics = {
                    "num-examples": int(self._seats.trained[seat]),
                    # A loss gets no noise, so under privacy the weights must not depend on it.
                    "train_loss": float(loss) if self._study.privacy.level == "none" else 1.0,
                }
                content = RecordDict({"metrics": MetricRecord(dict(metrics))})
                content[next(iter(sent.content.array_records))] = self._record(
                    request.weights + update
                )
                yield seat, Message(content, reply_to=sent)

    def _record(self, vector: Vector) -> ArrayRecord:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        parts = zip(self._shapes.items(), np.split(vector, ends), strict=False)
        return ArrayRecord({name: Array(part.reshape(shape)) for (name, shape), part in parts})

    def _vector(self, record: ArrayRecord, buffers: Vector) -> Vector:
        parts = [record[name].numpy().reshape(math.prod(s)) for name, s in self._shapes.items()]
        return np.concatenate([*parts, buffers], dtype=np.float32)

    @contextmanager
    def _calling(self, method: str, phase: int) -> Iterator[None]:
        """Set the stage for one of the strategy's methods, and name its failure."""
        plain, name = self._plain, self._study.strategy.name
        seed = integer(self._study.seed, Purpose.STRATEGY, plain.run, plain.round, phase)
        with (
            blaming(f"strategy {name} failed in {method}", RunError),
            seeded(seed),
            _cheap_collections(),
        ):
            yield
        if plain.round in (1, self._study.train.rounds):  # any lasting change shows by the end
            self._check_outside()

    def _outside_digest(self) -> str:
        """Hash the strategy's classes, with their attributes and the globals that they use."""
        return callable_digest([type(layer) for layer in layers(self._kept["strategy"])])

    def _check_outside(self) -> None:
        if self._outside_digest() != self._outside:
            raise RunError(
                f"strategy.name: {self._study.strategy.name} changes something outside its "
                "instance, such as a global or a class attribute. All runs share those, so one "
                "run would affect another. Keep it on `self`."
            )


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """QFedAvg collects garbage for every reply, which takes 0.1 s if it has to look at torch."""
    gc.collect(1)  # freezing would keep young garbage for ever
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
