"""What a trainer is given and gives back. A task is one client's training in one run's round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.models.transfers import upload
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Arrays, Request


class Part(NamedTuple):
    """Those tasks of one request that are in a group."""

    request: Request
    places: Rows  # among the request's seats
    tasks: list[Rows]  # the records that each trains on

    @property
    def seats(self) -> list[int]:
        return [self.request.seats[place] for place in self.places.tolist()]


class Group:
    """Tasks that can train side by side, as their requests have one round, config and reduce."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts, self.request = parts, parts[0].request
        self.each = self.request.reduce == "each"
        self.tasks = [rows for part in parts for rows in part.tasks]
        self.counts = [len(part.tasks) for part in parts]

    def weights(self, device: torch.device) -> Tensor:
        """Return the weights that each part starts from: [part, weight]."""
        vectors: list[Any] = [part.request.weights for part in self.parts]
        if isinstance(vectors[0], Tensor):  # see `Connection.device`
            return torch.stack(vectors)
        return upload(np.stack(vectors), device)

    def generators(self, seed: int) -> list[np.random.Generator]:
        """Make each task's generator, which does not depend on how tasks were grouped."""
        return [
            generator(seed, Purpose.TASK, part.request.run, part.request.round, seat)
            for part in self.parts
            for seat in part.seats
        ]


class Trained(NamedTuple):
    # For each part, the change in weights: a row for each task, or with `reduce = "sum"` one row
    # of float64, their sum weighted by size.
    updates: Sequence[Tensor]
    loss: Tensor  # for each task: of the received weights, on its first batch
    kept: dict[tuple[Request, int], Arrays]  # by request and seat: see `Reply.by_seat`


class Cache:
    """Keeps tensors until it is full.

    Rounds come back to everything in turn, so the oldest is always the next to be used.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0
        self._values: dict[Hashable, list[Tensor]] = {}

    def clear(self) -> None:
        self._values, self.size = {}, 0

    def get(self, key: Hashable, make: Callable[[], list[Tensor]]) -> list[Tensor]:
        if key in self._values:
            return self._values[key]
        tensors = make()
        if (size := self.size + sum(tensor.nbytes for tensor in tensors)) <= self.budget:
            self._values[key], self.size = tensors, size
        return tensors


@dataclass(eq=False)
class Trainer(ABC):
    """Runs a study's method for a group. Each must give the sequential trainer's weights."""

    context: Context
    cache: Cache
    pads: bool = False  # whether a group's tasks may have unequal numbers of records
    is_ragged = False  # whether its parts may have unequal numbers of tasks

    def width(self, size: int) -> int:
        """Return a number that is equal for the sizes of tasks that may share a group."""
        return size

    def task_bytes(self, width: int, record_bytes: int, *, each: bool) -> int:
        """Return the memory that one task of a group takes."""
        weights = 4 * self.context.model.layout.size("shared", "personal", "frozen")
        return width * record_bytes + (2 * weights if each else weights)

    @abstractmethod
    def __call__(self, group: Group) -> Trained: ...
