"""Which node gets which tasks."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.wire.requests import Request

Tiles = dict[int, list[Request]]  # by node

# A run with fewer records x weights takes less time than an exchange, so it is never split.
SPLIT_ABOVE = 2 * 10**7


class Placement(Protocol):
    def tile(self, orders: list[tuple[RunState, Request]]) -> Tiles: ...

    def name(self, node: int) -> str: ...


@dataclass(frozen=True)
class SimulatedNodes:
    """Simulated nodes, any of which can host any client.

    The tasks are laid in a row, run by run, and cut into equal shares of work. So a node gets few
    distinct models, and at most two runs that it shares with another.
    """

    nodes: list[int]
    split_above: int = SPLIT_ABOVE

    def tile(self, orders: list[tuple[RunState, Request]]) -> Tiles:
        costs = [member.roster.sizes[o.seats] * float(o.weights.size) for member, o in orders]
        share = sum(cost.sum() for cost in costs) / len(self.nodes)
        tiles: Tiles = defaultdict(list)
        before = 0.0
        for (member, order), cost in zip(orders, costs, strict=True):
            # A task goes to the node in whose share its middle lies.
            middles = before + cost.cumsum() - cost / 2
            if cost.sum() / 2 <= self.split_above or member.study.train.centralized:
                middles[:] = before + cost.sum() / 2
            places = (middles // share).astype(int)
            for place in dict.fromkeys(places.tolist()):
                seats = np.compress(places == place, order.seats).tolist()
                partial = len(seats) < len(order.seats)
                tiles[self.nodes[place]].append(replace(order, seats=seats, partial=partial))
            before += cost.sum()
        return tiles

    def name(self, node: int) -> str:
        return f"simulated node {node}"


@dataclass(frozen=True)
class RealNodes:
    """Real nodes, each of which is one client."""

    nodes: dict[str, int]  # by client name

    def tile(self, orders: list[tuple[RunState, Request]]) -> Tiles:
        tiles: Tiles = defaultdict(list)
        for member, order in orders:
            for seat in order.seats:
                client = member.pool_info.names[member.roster.clients[seat]]
                tiles[self.nodes[client]].append(replace(order, seats=[seat], partial=True))
        return tiles

    def name(self, node: int) -> str:
        return next(f"node {name} ({node})" for name, own in self.nodes.items() if own == node)
