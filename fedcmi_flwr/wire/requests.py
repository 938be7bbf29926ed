"""What the server asks of the clients, and what they reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Arrays = Mapping[str, NDArray[Any]]
Reduce = Literal["sum", "each"]


@dataclass(frozen=True)
class Setup:
    """A run's data and model as the server sees them. A node that sees others refuses."""

    data: str  # the digest of its population
    fingerprint: dict[str, str] = field(default_factory=dict)
    draw: int = 0  # whose model has the run's frozen weights
    moving: list[str] = field(default_factory=list)  # see `Layout.of`
    trainer: str = "sequential"  # chosen once, in the plan
    pads: bool = False  # whether the vectorized trainer pads clients of uneven size


@dataclass(frozen=True, eq=False)
class Request:
    """The tasks of some seats of one run in one round, all starting from the same weights.

    Args:
        shared: For all the seats: "weights", "received.NAME", and in evaluation "personal", the
            participants' mean.
        by_seat: For each seat that has any: "personal" and "state.NAME".
        config: What the strategy sent.
        reduce: Whether to reply with each seat's update, or with their sum weighted by size.
        pooled: Whether the seats' records are trained on as one client's.
        partial: Other nodes have the rest of the run, so a sum must come back as float64.

    Example:
        Request(0, 3, 1, seats=[0, 3], setup=setup, shared={"weights": w}, config={"lr": 0.1})
    """

    point: int
    run: int
    round: int
    seats: list[int]
    setup: Setup
    shared: Arrays
    by_seat: Mapping[int, Arrays] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    reduce: Reduce = "sum"
    pooled: bool = False
    partial: bool = False

    @property
    def weights(self) -> Vector:
        return self.shared["weights"]


@dataclass(frozen=True, eq=False)
class Reply:
    """A node's answer to one request.

    Args:
        arrays: After training, "update" (the change in weights: a row for each seat, or one for
            their sum) and "loss" (for each seat, the received model's on its first batch). After
            evaluation, "record", "chosen" (U) and "loss.NAME", with the seats' records in order.
            A real node sends sums in their place: see `clients/real/sums.py`.
        by_seat: "personal", "state.NAME" and "send.NAME".
        finite: False if the run overflowed, in which case the arrays are zeros.
    """

    arrays: Arrays
    by_seat: Mapping[int, Arrays] = field(default_factory=dict)
    finite: bool = True
