"""How one run turns its clients' updates into new weights."""

from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from fedcmi_flwr.sampling.designs import Seats
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Reduce, Reply, Request, Vector

Answered = list[tuple[Request, Reply]]


class Aggregator(Protocol):
    reduce: ClassVar[Reduce]
    resumable: ClassVar[bool]  # whether the weights are all the state that it has

    def orders(self, plain: Request) -> list[Request]:
        """This round's orders, given the one that plain FedAvg would send."""

    def combine(self, weights: Vector, answered: Answered) -> Vector:
        """The next weights. The orders may have been split among nodes since they were made."""


@dataclass(frozen=True)
class Average:
    """FedAvg: the clients' weights, averaged by their numbers of training records."""

    roster: Seats
    reduce: ClassVar[Reduce] = "sum"
    resumable: ClassVar[bool] = True

    def orders(self, plain: Request) -> list[Request]:
        return [plain]

    def combine(self, weights: Vector, answered: Answered) -> Vector:
        records = sum(int(self.roster.trained[order.seats].sum()) for order, _ in answered)
        first, *others = (answer["update"][0] for _, answer in answered)
        # Partial sums are float64, so adding them up rounds only once, in whatever groups.
        return weights + sum(others, first).astype(np.float32, copy=False) / np.float32(records)


@dataclass(frozen=True)
class ClippedAverage:
    """Client-level privacy (McMahan et al. 2018): clip each update, and add noise to their sum."""

    study: Study
    trainable: int  # buffers lie past this in the vector; they get no noise, so they do not move
    reduce: ClassVar[Reduce] = "each"
    resumable: ClassVar[bool] = True

    def orders(self, plain: Request) -> list[Request]:
        return [replace(plain, reduce=self.reduce)]

    def combine(self, weights: Vector, answered: Answered) -> Vector:
        privacy, order = self.study.privacy, answered[0][0]
        updates = np.concatenate([answer["update"][:, : self.trainable] for _, answer in answered])
        norms = np.linalg.norm(updates.astype(np.float64), axis=1)
        total = (privacy.clip / np.maximum(norms, privacy.clip)) @ updates
        rng = generator(self.study.seed, Purpose.NOISE, order.run, order.round)
        total += rng.normal(scale=privacy.noise * privacy.clip, size=self.trainable)
        moved = weights.copy()
        moved[: self.trainable] += total / len(updates)
        return moved
