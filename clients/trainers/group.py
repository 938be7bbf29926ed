"""What a trainer is given and gives back."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache, MemoryEstimate
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import KEYS, Study
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Arrays, Request

# The keys that shape a client's training, and those of them that plain SGD needs.
_SECTIONS = ("model", "optimizer", "method", "train")
PLAIN_KEYS = {
    *("model.name", "model.hidden", "train.rounds", "train.epochs", "train.batch_size"),
    *("train.lr", "train.lr_decay", "train.lr_decay_every", "train.fraction", "train.alone"),
    *("train.centralized", "train.augment", "train.precision", "train.diverged_above"),
}


@dataclass(frozen=True)
class Group:
    """Tasks that can train side by side: T of them from R runs, run by run."""

    requests: list[Request]  # [R], alike in round, config and reduce
    weights: Tensor  # [R, weights]
    runs: NDArray[np.int64]  # [T], as places in `requests`
    seats: NDArray[np.int64]  # [T]
    tasks: list[NDArray[np.int64]]  # [T]: the records that each trains on

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        """[R, B, n], unless the trainer is ragged: each run has B clients, with n records each."""
        return np.concatenate(self.tasks).reshape(len(self.requests), -1, len(self.tasks[0]))

    @property
    def each(self) -> bool:
        return self.requests[0].reduce == "each"

    def generators(self, seed: int) -> list[np.random.Generator]:
        """Make each task's generator, which does not depend on how tasks were grouped."""
        return [
            generator(seed, Purpose.TASK, self.requests[run].run, self.requests[run].round, seat)
            for run, seat in zip(self.runs.tolist(), self.seats.tolist(), strict=True)
        ]


@dataclass(frozen=True)
class Trained:
    # The change: [T, weights], or without `each` and for equal sizes, summed to [R, weights].
    # Tasks may also take two axes, [R, B], here and in `loss`.
    update: Tensor
    loss: Tensor  # [T]: of the received weights, on the first batch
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
    is_ragged: bool = False  # whether a group's runs may have unequal numbers of tasks
    pads: bool = False  # whether its tasks may have unequal numbers of records

    def __init__(
        self, study: Study, model: NodeModel, recipe: Recipe, records: Records, cache: Cache
    ) -> None: ...

    @staticmethod
    def declines(study: Study, model: NodeModel, records: Records) -> str | None:
        """Return why it cannot train this study, or None."""
        return None

    @staticmethod
    def slows(study: Study, model: NodeModel, memory: MemoryEstimate, size: int) -> str | None:
        """Return why it would be slow where the usual task has `size` records, or None."""
        return None

    @staticmethod
    def width(study: Study, size: int) -> int:
        """Equal for the sizes of tasks that may share a group."""
        return size

    @staticmethod
    def tasks_at_once(study: Study, memory: MemoryEstimate, width: int, *, each: bool) -> int:
        return memory.tasks_at_once(width, each=each)

    def __call__(self, group: Group) -> Trained: ...


def other_key(study: Study, implemented: Collection[str]) -> str | None:
    """Return a training key that is set but not `implemented`. So new keys are declined."""
    for name, key in KEYS.items():
        is_other = name.partition(".")[0] in _SECTIONS and name not in implemented
        if is_other and study.value(name) != key.default:
            return name
    return None
