"""FedAvg over the clients that V selects, for a whole stack of runs at once."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from logging import INFO

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.strategies import by_seat
from fedcmi_flwr.strategies.aggregators import Replied, plain_config
from fedcmi_flwr.strategies.exchange import check_reply
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.placement import Placement, Tiles
from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.wire.messages import pack, unpack_replies
from fedcmi_flwr.wire.requests import Request


class SelectedFedAvg(Strategy):
    """Clients that V leaves out are never asked to train, only for their losses.

    Each run has weights of its own, in its state, so Flower's one ArrayRecord goes unused.
    """

    def __init__(self, stack: list[StackedRun], placement: Placement, hook: LossHook) -> None:
        self.stack, self.placement, self.hook = stack, placement, hook
        self._tiles: Tiles = {}

    @property
    def active(self) -> list[StackedRun]:
        return [run for run in self.stack if not run.done]

    def summary(self) -> None:
        log(INFO, "\t└──> %d runs, each over the clients that its V selects", len(self.stack))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        requests = []
        for run in self.active:
            seats = select_clients(run.study, run.assignment, server_round)
            plain = plain_request(run, server_round, seats)
            requests += [(run, request) for request in run.aggregator.requests(plain)]
        return self._messages(requests, config, MessageType.TRAIN)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, None]:
        by_run = self._replies(replies, training=True)
        for run in self.active:
            replied, state = by_run[run], run.state
            if server_round == 1 and replied:
                losses = np.concatenate([reply.arrays["loss"] for _, reply in replied])
                # A strategy gets the loss that is trained on, and a ledger the label's own units.
                sd = 1.0 if run.study.model.losses else run.plan.description["label_scaling"][1]
                state = replace(state, untrained=float(losses.mean()) * sd**2)
            if finite := all(reply.finite for _, reply in replied):
                with np.errstate(over="ignore", invalid="ignore"):
                    state = run.aggregator.combine(state, replied)
                run.state = replace(state, by_seat=by_seat.updated(state.by_seat, replied))
            if not (finite and np.isfinite(state.weights).all()):
                self.hook.diverged(run, f"its weights overflowed in round {server_round}")
        return None, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        requests = []
        for run in self.active:
            if server_round in run.study.evaluated_rounds:
                plain = plain_request(run, server_round, [*range(len(run.assignment))])
                mean = prefixed("personal", by_seat.means(run, "personal"))
                plain = replace(plain, shared={**plain.shared, **mean})
                requests += [(run, request) for request in run.aggregator.scored(plain)]
        return self._messages(requests, config, MessageType.EVALUATE)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        for run, replied in self._replies(replies, training=False).items():
            if all(reply.finite for _, reply in replied):
                self.hook.collect(run, server_round, replied)
            else:
                self.hook.diverged(run, f"its losses overflowed in round {server_round}")

    def _messages(
        self, requests: list[tuple[StackedRun, Request]], config: ConfigRecord, kind: str
    ) -> list[Message]:
        self._tiles, messages = self.placement.tile(requests), []
        stack = json.dumps([(run.point, run.index) for run in self.stack])
        for node, own in self._tiles.items():
            content = pack([_with_state(run, request, kind) for run, request in own])
            content["config"] = ConfigRecord({**config, "stack": stack})
            messages.append(Message(content, node, kind))
        return messages

    def _replies(self, messages: Iterable[Message], *, training: bool) -> dict[StackedRun, Replied]:
        """Each run's replies in the order of its seats, whatever order they came in."""
        by_node = {own.metadata.src_node_id: own for own in messages if not own.has_error()}
        by_run: dict[StackedRun, Replied] = defaultdict(list)
        for node, requests in self._tiles.items():
            if node not in by_node:
                raise RunError(f"{self.placement.name(node)} gave no answer")
            try:
                replies = unpack_replies(by_node[node].content)
                for (run, request), reply in zip(requests, replies, strict=True):
                    check_reply(run, request, reply, training=training)
                    by_run[run].append((request, reply))
            except (ValueError, TypeError, LookupError, AttributeError) as error:
                raise RunError(f"{self.placement.name(node)} sent a bad reply: {error}") from None
        for replied in by_run.values():
            replied.sort(key=lambda pair: pair[0].seats[0])
        return by_run


def plain_request(run: StackedRun, round_: int, seats: list[int]) -> Request:
    shared = {"weights": run.state.weights, **prefixed("received.", by_seat.means(run, "send."))}
    config = plain_config(run.study, round_)
    return Request(run.point, run.index, round_, seats, run.setup, shared, config=config)


def _with_state(run: StackedRun, request: Request, kind: str) -> Request:
    """A node gets the state of its own seats alone, and in evaluation only if they use it."""
    if not run.state.by_seat or (kind != MessageType.TRAIN and run.study.scored == "shared"):
        return request
    return replace(request, by_seat=by_seat.for_clients(run.state.by_seat, request.seats))
