"""What a trainer is given and gives back, and the order in which it meets the records."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.study.keys import TrainKeys
from fedcmi_flwr.study.seeds import Purpose, generator


@dataclass(frozen=True)
class Group:
    """Tasks that can train side by side: R runs with B clients each, who all have n records."""

    weights: Tensor  # [R, weights]
    rows: NDArray[np.int64]  # [R, B, n]
    runs: list[int]  # [R]
    seats: NDArray[np.int64]  # [R, B]
    round: int
    rate: float
    proximal_mu: float
    each: bool

    def generators(self, seed: int) -> list[np.random.Generator]:
        """One for each task, run by run, that does not depend on how tasks were grouped."""
        return [
            generator(seed, Purpose.TASK, run, self.round, seat)
            for run, seats in zip(self.runs, self.seats.tolist(), strict=True)
            for seat in seats
        ]


@dataclass(frozen=True)
class Trained:
    update: Tensor  # the change: [R, B, weights] if `each`, else summed to [R, 1, weights]
    loss: Tensor  # [R, B]: of the received weights, on the first batch


class Trainer(Protocol):
    def __call__(self, group: Group) -> Trained: ...


def is_full_batch(train: TrainKeys, size: int) -> bool:
    return train.batch_size == "full" or train.batch_size >= size - 1


def batches(train: TrainKeys, size: int, rng: np.random.Generator) -> list[NDArray[np.int64]]:
    """One task's batches for all its epochs, as positions among its records."""
    if is_full_batch(train, size):
        return [np.arange(size)] * train.epochs
    # Stopping short of `size - 1` joins a last batch of one record, which BatchNorm rejects, to
    # the one before.
    step = int(train.batch_size)
    cuts = list(range(step, size if step == 1 else size - 1, step))
    return [part for _ in range(train.epochs) for part in np.split(rng.permutation(size), cuts)]
