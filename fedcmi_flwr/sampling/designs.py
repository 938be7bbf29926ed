"""Who sits in a run, who takes part (V), and which records are trained on (U).

A run's clients have seats. In a supersample, pair i has seats 2i and 2i + 1, and a seat's records
are its n pairs, flattened. All of this follows from the seed, so the server and the clients agree
on it without sending it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.study.keys import DesignKeys, Study
from fedcmi_flwr.study.seeds import Purpose, generator


@dataclass(frozen=True)
class Seats:
    """One run's seats."""

    draw: int
    clients: NDArray[np.int64]  # each seat's position in the pool; without a pool, the seat itself
    sizes: NDArray[np.int64]  # each seat's records, held-out ones included
    trained: NDArray[np.int64]  # how many of them it would train on
    takes_part: NDArray[np.bool_]

    @classmethod
    def of(cls, study: Study, pool_info: PoolInfo, run: int) -> Self:
        draw = draw_of(study.design, run)
        if pool_info.names:
            clients = seat_clients(study, len(pool_info.names), draw)
        else:
            clients = np.arange(2 * study.population.clients)
        if study.design.kind == "split":
            sizes = np.full(len(clients), 2 * study.population.samples)
            sizes = np.array(pool_info.sizes)[clients] if pool_info.names else sizes
            trained = np.array([size - _share(study.design.holdout, size) for size in sizes])
            order = generator(study.seed, Purpose.V, draw).permutation(len(clients))
            return cls(
                draw, clients, sizes, trained, order >= _share(study.design.unseen, len(order))
            )
        trained = np.full(len(clients), study.population.samples)
        return cls(draw, clients, 2 * trained, trained, _one_of_each_pair(_bits_v(study, run)))

    def __len__(self) -> int:
        return len(self.clients)


def draw_of(design: DesignKeys, run: int) -> int:
    if design.kind == "audit":
        return 0
    return run // {"mirror": 2, "paper": design.repeats}.get(design.kind, 1)


def seat_clients(study: Study, pool_size: int, draw: int) -> NDArray[np.int64]:
    """The clients of a pool that a draw seats. Their random order is what pairs them."""
    if study.design.kind == "split":
        return np.arange(pool_size)
    rng = generator(study.seed, Purpose.CLIENTS, draw)
    return rng.choice(pool_size, 2 * study.population.clients, replace=False)


def seat_records(study: Study, available: int, draw: int, seat: int) -> NDArray[np.int64]:
    """The positions, among its own records, that a pool's client brings to a draw."""
    if study.design.kind == "split":
        return np.arange(available)
    rng = generator(study.seed, Purpose.RECORDS, draw, seat)
    return rng.choice(available, 2 * study.population.samples, replace=False)


def selected(study: Study, run: int, seat: int, size: int) -> NDArray[np.bool_]:
    """Which of a seat's records it trains on if it takes part: those that U selects."""
    design = study.design
    rng = generator(study.seed, Purpose.U, run // 2 if design.kind == "mirror" else run, seat)
    if design.kind == "split":
        return rng.permutation(size) >= _share(design.holdout, size)
    return _one_of_each_pair(rng.integers(2, size=size // 2))


def training_seats(study: Study, roster: Seats, run: int, round_: int) -> NDArray[np.int64]:
    """The seats that train in a round: all that take part, or `train.fraction` of them."""
    taking_part = np.flatnonzero(roster.takes_part)
    if study.train.fraction == 1:
        return taking_part
    count = max(1, round(study.train.fraction * len(taking_part)))
    rng = generator(study.seed, Purpose.FRACTION, run, round_)
    return np.sort(rng.choice(taking_part, count, replace=False))


def _bits_v(study: Study, run: int) -> NDArray[np.int64]:
    kind = study.design.kind
    position = run if kind == "audit" else draw_of(study.design, run)
    bits = generator(study.seed, Purpose.V, position).integers(2, size=study.population.clients)
    return 1 - bits if kind == "mirror" and run % 2 else bits


def _one_of_each_pair(bits: NDArray[np.int64]) -> NDArray[np.bool_]:
    return (bits[:, None] == np.arange(2)).ravel()


def _share(share: float, total: int) -> int:
    """That share of `total`, leaving at least one on each side."""
    return min(max(round(share * total), 1), total - 1)
