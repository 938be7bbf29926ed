"""What an aggregator is given, and what it returns.

Clients are named by their seats, which are their positions in the run's `Assignment`. Weights are
one vector: the trainable parameters, and then the buffers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.wire.requests import Arrays, Reduce, Vector


@dataclass(frozen=True, eq=False)
class State:
    """All that a run carries between rounds. It is never changed, so a failed round loses nothing.

    An aggregator may replace the first three fields. The others are the transport's.
    """

    weights: Vector
    server: Arrays | None = field(default_factory=dict)  # the aggregator's; None bars checkpoints
    warnings: tuple[Remark, ...] = ()
    round: int = 1  # the one that is being played
    by_seat: Mapping[int, Arrays] = field(default_factory=dict)  # see `client_state.py`
    columns: Arrays = field(default_factory=dict)  # what the evaluations so far gave, stacked
    untrained: float = 0.0  # the training loss in round 1


@dataclass(frozen=True, eq=False)
class Task:
    """Clients that train, or are scored, from the same weights."""

    clients: list[int]
    weights: Vector
    config: Mapping[str, Any] = field(default_factory=dict)  # beyond "lr" and "server-round"
    reduce: Reduce = "sum"  # "each" asks for every client's update, where a mean will not do
    pooled: bool = False  # whether their records are trained on as one client's


@dataclass(frozen=True, eq=False)
class Update:
    """The change that a client made to the weights, or the weighted mean of a node's clients'."""

    clients: list[int]
    delta: NDArray[np.floating[Any]]
    num_examples: int
    loss: float  # of the weights that were received, on the first batch


class Aggregator(Protocol):
    """The server's rule in one run. What it must remember for a resumed run goes in the state."""

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        """Return a round's training tasks, given the clients that V selects for it."""

    def aggregate(self, state: State, updates: Sequence[Update]) -> State:
        """Return the next state, given the updates in the order of their clients."""

    def configure_evaluate(self, state: State) -> Sequence[Task]:
        """Return who is scored, and on which weights."""

    def shares(self) -> NDArray[np.float64]:
        """Return each client's weight in the means of personal tensors and of what clients send."""
