"""One round of a whole stack of runs: their aggregators' tasks go out, and updates come back."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, Message, MessageType
from flwr.serverapp import Grid

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.models.transfers import are_finite, upload
from fedcmi_flwr.strategies import client_state
from fedcmi_flwr.strategies.exchange import check_reply, exchange
from fedcmi_flwr.strategies.fedavg import FedAvg
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.interface import Update
from fedcmi_flwr.strategies.placement import RealNodes, Requests, SimulatedNodes
from fedcmi_flwr.strategies.stack import RunId, StackedRun
from fedcmi_flwr.wire.messages import pack, unpack_replies
from fedcmi_flwr.wire.requests import Reply, Request

Replied = list[tuple[Request, Reply]]


@dataclass(frozen=True)
class Connection:
    """How the server reaches the nodes."""

    grid: Grid
    placement: SimulatedNodes | RealNodes
    config: Mapping[str, Any] = field(default_factory=dict)  # goes with every message
    timeout: float | None = None
    # A node in this process is asked without messages if it has a GPU, where FedAvg's weights stay.
    device: torch.device | None = None
    ask: Callable[[list[RunId], list[Request], bool], list[Reply]] | None = None


@dataclass
class Rounds:
    """Plays a stack's rounds. An exchange is slow, so all its runs share one message to a node."""

    stack: list[StackedRun]
    connection: Connection
    hook: LossHook
    saved_round: int = 0  # that of the latest checkpoint, for which real nodes keep their state

    @property
    def active(self) -> list[StackedRun]:
        """The runs that have neither finished nor diverged."""
        return [run for run in self.stack if not run.done]

    @property
    def _members(self) -> list[RunId]:
        return [(run.point, run.index) for run in self.stack]

    def play(self, round_: int) -> None:
        """Train every active run for a round, and score those whose evaluation is due."""
        self.train(round_)
        self.evaluate(round_)

    def train(self, round_: int) -> None:
        """Have the selected clients train, and each run's aggregator combine their updates."""
        active = self.active
        for run in active:
            if self.connection.device and type(run.aggregator) is FedAvg:
                weights: Any = upload(run.state.weights, self.connection.device)
                run.state = replace(run.state, weights=weights)
        requests = [(run, sent) for run in active for sent in run.training_requests(round_)]
        by_run = self._ask(requests, MessageType.TRAIN)
        sound = {run for run in active if all(reply.finite for _, reply in by_run[run])}
        for run in filter(sound.__contains__, active):
            _aggregate(run, by_run[run], round_)
        finite = are_finite([run.state.weights for run in active])
        for run, is_finite in zip(active, finite, strict=True):
            if not (is_finite and run in sound):
                self.hook.diverged(run, f"its weights overflowed in round {round_}")

    def evaluate(self, round_: int) -> None:
        """Have the clients score their records, and hand the losses to the hook."""
        due = [run for run in self.active if round_ in run.study.evaluated_rounds]
        requests = [(run, sent) for run in due for sent in run.evaluation_requests(round_)]
        for run, replied in self._ask(requests, MessageType.EVALUATE).items():
            if all(reply.finite for _, reply in replied):
                self.hook.collect(run, round_, replied)
            else:
                self.hook.diverged(run, f"its losses overflowed in round {round_}")

    def message(self, node: int, requests: Requests, kind: str) -> Message:
        """Return a node's message."""
        content = pack([_with_client_state(run, request, kind) for run, request in requests])
        stack = json.dumps(self._members)
        config = {**self.connection.config, "stack": stack, "saved-round": self.saved_round}
        content["config"] = ConfigRecord(config)
        return Message(content, node, kind)

    def _ask(self, requests: Requests, kind: str) -> dict[StackedRun, Replied]:
        """Return each run's checked replies, in the order of its seats."""
        connection, name = self.connection, self.connection.placement.name
        tiles = connection.placement.tile(requests)
        sent = [] if connection.ask else [self.message(*tile, kind) for tile in tiles.items()]
        received = exchange(connection.grid, sent, name, connection.timeout)
        by_node = {message.metadata.src_node_id: message for message in received}
        by_run: dict[StackedRun, Replied] = defaultdict(list)
        for node, tile in tiles.items():
            try:
                if connection.ask:
                    asked = [_with_client_state(run, request, kind) for run, request in tile]
                    replies = connection.ask(self._members, asked, kind == MessageType.TRAIN)
                else:
                    replies = unpack_replies(by_node[node].content)
                for (run, request), reply in zip(tile, replies, strict=True):
                    check_reply(run, request, reply, training=kind == MessageType.TRAIN)
                    by_run[run].append((request, reply))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise RunError(f"{name(node)} sent a bad reply: {error}") from None
        for replied in by_run.values():
            replied.sort(key=lambda pair: pair[0].seats[0])
        return by_run


def _with_client_state(run: StackedRun, request: Request, kind: str) -> Request:
    """Add the state of the request's clients, which an evaluation of the shared model lacks."""
    if not run.state.by_seat or (kind == MessageType.EVALUATE and run.study.scored == "shared"):
        return request
    return replace(request, by_seat=client_state.for_clients(run.state.by_seat, request.seats))


def _aggregate(run: StackedRun, replied: Replied, round_: int) -> None:
    state = replace(run.state, round=round_)
    if round_ == 1 and replied:
        losses = np.concatenate([reply.arrays["loss"] for _, reply in replied])
        # A strategy gets the loss that is trained on, and a ledger the label's units.
        sd = 1.0 if run.study.model.losses else run.plan.description["label_scaling"][1]
        state = replace(state, untrained=float(losses.mean()) * sd**2)
    updates = sorted(_updates(run, replied), key=lambda update: update.clients[0])
    with np.errstate(over="ignore", invalid="ignore"):
        state = run.aggregator.aggregate(state, updates)
    run.state = replace(state, by_seat=client_state.updated(state.by_seat, replied))


def _updates(run: StackedRun, replied: Replied) -> Iterator[Update]:
    """Yield the replies as updates. A node's weighted sum is one update with more examples."""
    for request, reply in replied:
        sizes = run.assignment.trained[request.seats].tolist()
        rows, losses = reply.arrays["update"], reply.arrays["loss"].tolist()
        if request.reduce == "each":
            for seat, delta, size, loss in zip(request.seats, rows, sizes, losses, strict=True):
                yield Update([seat], delta, size, loss)
        else:
            delta, loss = (
                rows[0] / np.float64(sum(sizes)),
                float(np.dot(losses, sizes) / sum(sizes)),
            )
            yield Update(request.seats, delta, sum(sizes), loss)
