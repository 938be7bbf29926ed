"""Which node gets which tasks."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.wire.requests import Request

Requests = list[tuple[StackedRun, Request]]
Tiles = dict[int, Requests]  # by node

# A run with fewer records x weights takes less time than an exchange, so it is never split.
SPLIT_ABOVE = 2 * 10**7


@dataclass(frozen=True)
class SimulatedNodes:
    """Nodes that can each host any client.

    The tasks are laid in a row, run by run, and cut into equal shares of work. So a node gets few
    distinct models, and at most two runs that it shares with another.
    """

    nodes: list[int]
    split_above: int = SPLIT_ABOVE

    def tile(self, requests: Requests) -> Tiles:
        """Share the requests among the nodes, cutting large ones by seat."""
        costs = [_costs(run, request) for run, request in requests]
        share = sum(cost.sum() for cost in costs) / len(self.nodes)
        tiles: Tiles = defaultdict(list)
        before = 0.0
        for (run, request), cost in zip(requests, costs, strict=True):
            # A task goes to the node in whose share its middle lies.
            middles = before + cost.cumsum() - cost / 2
            if cost.sum() / 2 <= self.split_above or request.pooled:
                middles[:] = before + cost.sum() / 2
            places = (middles // share).astype(int)
            for place in dict.fromkeys(places.tolist()):
                seats = np.compress(places == place, request.seats).tolist()
                partial = len(seats) < len(request.seats)
                tiles[self.nodes[place]].append(
                    (run, replace(request, seats=seats, partial=partial))
                )
            before += cost.sum()
        return tiles

    def name(self, node: int) -> str:
        return f"simulated node {node}"


@dataclass(frozen=True)
class RealNodes:
    """Nodes that are each one client. They send float32 updates, for the server to weight."""

    nodes: dict[str, int]  # by client name
    digests: dict[str, list[str]]  # of each one's data at each point, when it joined

    def tile(self, requests: Requests) -> Tiles:
        """Give each client's node its part of the requests."""
        tiles: Tiles = defaultdict(list)
        for run, request in requests:
            for seat in request.seats:
                client = run.plan.pool.names[run.assignment.clients[seat]]
                setup = replace(request.setup, data=self.digests[client][run.point])
                single = replace(request, seats=[seat], setup=setup, reduce="each")
                tiles[self.nodes[client]].append((run, single))
        return tiles

    def name(self, node: int) -> str:
        (name,) = (name for name, number in self.nodes.items() if number == node)
        return f"node {name} ({node})"


def _costs(run: StackedRun, request: Request) -> NDArray[Any]:
    """Return the work of each seat, in records x weights."""
    weights = run.plan.layout.size("shared", "personal", "frozen")
    return run.assignment.sizes[request.seats] * float(weights)
