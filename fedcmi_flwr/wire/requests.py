"""What the server asks of the clients, and what they answer."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Reduce = Literal["sum", "each"]

# Training answers with
#   "loss" [seats]: the received model's loss on each seat's first batch;
#   "update": the change in weights, [seats, weights] under `each`, and under `sum` one row, the sum
#             weighted by the seats' training records;
#   "finite" []: false if training diverged, in which case the others are zeros.
# Evaluation answers with "finite", "record" and each loss by name, the seats' records in order.
Reply = dict[str, NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Request:
    """The tasks of some seats of one run in one round, all starting from the same weights."""

    point: int
    run: int
    round: int
    seats: list[int]
    weights: Vector
    reduce: Reduce = "sum"
    lr: float | None = None  # a strategy's own, in place of train.lr
    proximal_mu: float = 0.0
    # Other nodes have the rest of the run's seats, so a sum must come back unrounded, as float64.
    partial: bool = False
