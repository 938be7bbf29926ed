"""Any Flower strategy as one run's aggregator.

The strategy sees a grid of its run's clients and writes its usual messages. Those become orders in
the stack's exchange, and the answers come back to it as the replies of a quickstart client.
"""

import gc
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as built_in
from flwr.serverapp.strategy import Strategy

from fedcmi_flwr.errors import InputError, RunError, explain
from fedcmi_flwr.models.loader import seeded
from fedcmi_flwr.sampling.designs import Seats
from fedcmi_flwr.strategies.aggregators import Answered, Average
from fedcmi_flwr.strategies.grids import FIRST_NODE, StandInGrid
from fedcmi_flwr.study.code import Code, factory, is_reference
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer
from fedcmi_flwr.wire.requests import Reduce, Request, Vector

Shapes = dict[str, tuple[int, ...]]
_MINIMUMS = ("min_available_nodes", "min_train_nodes")


def make_strategy(study: Study, code: dict[str, Code], clients: int) -> Strategy:
    """A new instance of the study's strategy, for rounds of that many clients."""
    name = study.strategy.name
    own = [key for key in built_in.__all__ if key not in ("Strategy", "Result")]
    by_lower_case = {key.lower(): getattr(built_in, key) for key in own}
    if is_reference(name):
        build = factory(name, code.get(name), "strategy.name")
    elif name.lower() in by_lower_case:
        build = by_lower_case[name.lower()]
    else:
        raise InputError(
            f"strategy.name: {name} is not file.py:function or one of {', '.join(own)}"
        )
    try:
        strategy = build(**study.strategy.options)
    except Exception as error:
        raise InputError(f"strategy.name: {name} could not be made: {explain(error)}") from error
    if reason := _why_unusable(strategy, clients):
        raise InputError(f"strategy.name: {name} {reason}")
    return strategy


def _why_unusable(strategy: object, clients: int) -> str | None:
    if not isinstance(strategy, Strategy):
        return f"gave a {type(strategy).__name__}, not a flwr.serverapp.strategy.Strategy"
    if type(strategy).start is not Strategy.start:
        return "overrides start(), which is never called, as all runs share one loop of rounds"
    if isinstance(strategy, built_in.FedXgbBagging | built_in.FedXgbCyclic):
        return "aggregates XGBoost trees, and the clients train PyTorch models"
    if isinstance(
        strategy,
        built_in.DifferentialPrivacyClientSideFixedClipping
        | built_in.DifferentialPrivacyClientSideAdaptiveClipping,
    ):
        return "trusts a client mod to clip, and there is none. Use the server-side wrapper."
    for key in _MINIMUMS:
        if getattr(strategy, key, 0) > clients:
            return f"has {key} = {getattr(strategy, key)}, but a round has {clients} clients"
    wrapped = getattr(strategy, "strategy", None)
    return None if wrapped is None else _why_unusable(wrapped, clients)


class StrategyAdapter:
    """The strategy gets the trainable parameters. Buffers pass it by, and are averaged."""

    reduce: ClassVar[Reduce] = "each"
    resumable: ClassVar[bool] = False

    def __init__(self, study: Study, strategy: Strategy, roster: Seats, shapes: Shapes) -> None:
        self._study, self._strategy, self._roster, self._shapes = study, strategy, roster, shapes
        self._trainable = sum(math.prod(shape) for shape in shapes.values())
        self._config = ConfigRecord({"lr": study.train.lr})
        self._has_moved = False
        self._sent: dict[int, Message] = {}

    def orders(self, plain: Request) -> list[Request]:
        self._plain = plain
        grid = StandInGrid([FIRST_NODE + seat for seat in plain.seats])
        with self._calling("configure_train", 0):
            arrays = self._record(plain.weights)
            sent = list(self._strategy.configure_train(plain.round, arrays, self._config, grid))
            self._sent = {message.metadata.dst_node_id - FIRST_NODE: message for message in sent}
            if len(self._sent) < len(sent) or not self._sent.keys() <= set(plain.seats):
                raise ValueError("it must send at most one message to each node of the grid")
            # Most strategies send everyone the same record, which then travels once.
            seats, records = defaultdict(list), {}
            for seat, message in sorted(self._sent.items()):
                (record,) = message.content.array_records.values()
                config: dict[str, Any] = {"lr": self._study.train.lr, "proximal-mu": 0}
                for own in message.content.config_records.values():
                    config.update(own)
                seats[id(record), float(config["lr"]), float(config["proximal-mu"])].append(seat)
                records[id(record)] = record
            buffers = plain.weights[self._trainable :]
            return [
                replace(
                    plain,
                    seats=own,
                    weights=self._vector(records[record], buffers),
                    reduce=self.reduce,
                    lr=lr,
                    proximal_mu=mu,
                )
                for (record, lr, mu), own in seats.items()
            ]

    def combine(self, weights: Vector, answered: Answered) -> Vector:
        replies = [reply for _, reply in sorted(self._replies(answered))]
        buffers = weights[self._trainable :]
        if answered:
            sums: Answered = [
                (order, {"update": self._roster.trained[None, order.seats] @ changes})
                for order, answer in answered
                for changes in [answer["update"][:, self._trainable :]]
            ]
            buffers = Average(self._roster).combine(buffers, sums)
        with self._calling("aggregate_train", 1):
            arrays, _ = self._strategy.aggregate_train(self._plain.round, replies)
            self._has_moved |= arrays is not None
            if self._plain.round == self._study.train.rounds and not self._has_moved:
                raise ValueError("it gave no weights in any round, perhaps for too few clients")
            return weights if arrays is None else self._vector(arrays, buffers)

    def _replies(self, answered: Answered) -> Iterable[tuple[int, Message]]:
        for order, answer in answered:
            for seat, update, loss in zip(
                order.seats, answer["update"], answer["loss"], strict=True
            ):
                sent = self._sent[seat]
                metrics = {
                    "num-examples": int(self._roster.trained[seat]),
                    # A loss gets no noise, so under privacy the weights must not depend on it.
                    "train_loss": float(loss) if self._study.privacy.level == "none" else 1.0,
                }
                content = RecordDict({"metrics": MetricRecord(dict(metrics))})
                content[next(iter(sent.content.array_records))] = self._record(
                    order.weights + update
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
        plain = self._plain
        seed = integer(self._study.seed, Purpose.STRATEGY, plain.run, plain.round, phase)
        try:
            with _all_seeded(seed), _cheap_collections():
                yield
        except Exception as error:
            name = self._study.strategy.name
            raise RunError(f"strategy {name} failed in {method}: {explain(error)}") from error


@contextmanager
def _all_seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which Flower's strategies draw from, and put them back."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """QFedAvg collects garbage for every reply, which takes 0.1 s if it has to look at torch."""
    gc.collect(1)  # freezing would keep young garbage for ever
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
