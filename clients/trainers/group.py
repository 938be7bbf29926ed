"""What a trainer is given and gives back."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Arrays, Request


@dataclass(frozen=True)
class Group:
    """Tasks that can train side by side: R runs with B clients each, who all have n records."""

    requests: list[Request]  # [R], alike in round, config and reduce
    weights: Tensor  # [R, weights]
    seats: NDArray[np.int64]  # [R, B]
    rows: NDArray[np.int64]  # [R, B, n]

    @property
    def each(self) -> bool:
        return self.requests[0].reduce == "each"

    def generators(self, seed: int) -> list[np.random.Generator]:
        """One for each task, run by run, that does not depend on how tasks were grouped."""
        return [
            generator(seed, Purpose.TASK, request.run, request.round, seat)
            for request, seats in zip(self.requests, self.seats.tolist(), strict=True)
            for seat in seats
        ]


@dataclass(frozen=True)
class Trained:
    update: Tensor  # the change: [R, B, weights] if `each`, else summed to [R, 1, weights]
    loss: Tensor  # [R, B]: of the received weights, on the first batch
    by_seat: dict[tuple[int, int], Arrays] = field(default_factory=dict)  # by (r, seat)


class Trainer(Protocol):
    """Runs a study's method for a group. The first in TRAINERS that does not decline is used.

    Example:
        class Idle(SequentialTrainer):
            @staticmethod
            def declines(study, model, records):
                return "it is for a rate of 0" if study.train.lr else None
    """

    name: str

    def __init__(
        self, study: Study, model: NodeModel, recipe: Recipe, records: Records, cache: Cache
    ) -> None: ...

    @staticmethod
    def declines(study: Study, model: NodeModel, records: Records) -> str | None:
        """Why it cannot, or should not, train this study."""

    def __call__(self, group: Group) -> Trained: ...
