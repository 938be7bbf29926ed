"""FedAvg over the clients that V selects, for a whole stack of runs at once."""

from collections import defaultdict
from collections.abc import Iterable
from logging import INFO

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.strategies.aggregators import Answered
from fedcmi_flwr.strategies.exchange import check_answer
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.placement import Placement, Tiles
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.wire.messages import from_array, pack_orders, to_array, unpack_arrays
from fedcmi_flwr.wire.requests import Request


class SelectedFedAvg(Strategy):
    """Its ArrayRecord holds one vector of weights for each run, under the member's key.

    Clients that V leaves out get no training order, only those that ask for their losses.
    """

    def __init__(self, members: list[RunState], placement: Placement, hook: LossHook) -> None:
        self.members, self.placement, self.hook = members, placement, hook
        self._by_run = {(member.point, member.run): member for member in members}
        self._tiles: Tiles = {}

    def summary(self) -> None:
        log(INFO, "\t└──> %d runs, each over the clients that its V selects", len(self.members))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._arrays, orders = arrays, []
        for member in self._active():
            seats = sampler(member.study).training_seats(member.roster, member.run, server_round)
            plain = self._order(member, server_round, seats.tolist(), arrays)
            orders += [(member, order) for order in member.aggregator.orders(plain)]
        return self._messages(orders, config, MessageType.TRAIN)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        answers, arrays = self._answers(replies, training=True), ArrayRecord()
        for member in self._active():
            answered = answers[member]
            if server_round == 1 and answered:
                losses = np.concatenate([answer["loss"] for _, answer in answered])
                member.untrained_loss = float(losses.mean())
            if _all_finite(answered):
                with np.errstate(over="ignore", invalid="ignore"):
                    weights = member.aggregator.combine(
                        from_array(self._arrays[member.key]), answered
                    )
                if np.isfinite(weights).all():
                    arrays[member.key] = to_array(weights)
                    continue
            self.hook.diverged(member, f"its weights overflowed in round {server_round}")
        return arrays, None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        orders = [
            (member, self._order(member, server_round, [*range(len(member.roster))], arrays))
            for member in self._active()
            if server_round in member.study.evaluated_rounds
        ]
        return self._messages(orders, config, MessageType.EVALUATE)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        for member, answered in self._answers(replies, training=False).items():
            if _all_finite(answered):
                self.hook.collect(member, server_round, [answer for _, answer in answered])
            else:
                self.hook.diverged(member, f"its losses overflowed in round {server_round}")

    def _active(self) -> list[RunState]:
        return [member for member in self.members if not member.done]

    def _order(
        self, member: RunState, round_: int, seats: list[int], arrays: ArrayRecord
    ) -> Request:
        return Request(member.point, member.run, round_, seats, from_array(arrays[member.key]))

    def _messages(
        self, orders: list[tuple[RunState, Request]], config: ConfigRecord, kind: str
    ) -> list[Message]:
        self._tiles = self.placement.tile(orders)
        header = {key: str(value) for key, value in config.items()} | {"stack": self.members[0].key}
        return [Message(pack_orders(own, header), node, kind) for node, own in self._tiles.items()]

    def _answers(self, replies: Iterable[Message], *, training: bool) -> dict[RunState, Answered]:
        """Each run's answers in the order of its seats, whatever order the replies came in."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies if not reply.has_error()}
        answers: dict[RunState, Answered] = defaultdict(list)
        for node, orders in self._tiles.items():
            if node not in by_node:
                raise RunError(f"{self.placement.name(node)} gave no answer")
            try:
                unpacked = unpack_arrays(by_node[node].content)
                for order, answer in zip(orders, unpacked, strict=True):
                    member = self._by_run[order.point, order.run]
                    check_answer(member, order, answer, training=training)
                    answers[member].append((order, answer))
            except (ValueError, TypeError, LookupError) as error:
                raise RunError(f"{self.placement.name(node)} sent a bad reply: {error}") from None
        for answered in answers.values():
            answered.sort(key=lambda pair: pair[0].seats[0])
        return answers


def _all_finite(answered: Answered) -> bool:
    return all(answer["finite"] for _, answer in answered)
