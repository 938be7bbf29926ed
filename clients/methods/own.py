"""A user's `train(model, loader, ...)` as a method."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from fedcmi_flwr.clients.methods.local import Local, cuts, epoch
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.records import Records, for_user
from fedcmi_flwr.study.code import where

OFFERED = ("epochs", "lr", "device", "round", "config", "state", "send", "received")


@dataclass(frozen=True)
class OwnFunction:
    function: Callable[..., Any]
    options: Mapping[str, Any]
    asks: tuple[str, ...]  # those of OFFERED that it names

    @classmethod
    def of(cls, function: Callable[..., Any], options: Mapping[str, Any], key: str) -> Self:
        signature = inspect.signature(function)
        later = list(signature.parameters)[2:]
        asks = tuple(name for name in OFFERED if name in later and name not in options)
        try:
            signature.bind("model", "loader", **dict.fromkeys(asks), **options)
        except TypeError as error:
            raise InputError(
                f"{key}: {where(function)} cannot be called: {error}. It gets the model and the "
                f"loader, and by name any of {', '.join(OFFERED)} and its method.options."
            ) from None
        return cls(function, options, asks)

    def __call__(self, local: Local) -> None:
        offered = vars(local) | {"device": local.records.device, "config": dict(local.config)}
        asked = {name: offered[name] for name in self.asks}
        # Its options are copied, or a list among them could pass something to the next task.
        self.function(local.model, Loader(local), **asked, **copy.deepcopy(self.options))


class Loader:
    """What code expects of a DataLoader. Each pass has the batches of a built-in epoch."""

    def __init__(self, local: Local) -> None:
        self._local, size, train = local, len(local.records), local.study.train
        self.dataset = OwnRecords(local.records)
        self.batch_size = size if train.batch_size == "full" else train.batch_size

    def __len__(self) -> int:
        return len(cuts(self._local.study.train, len(self.dataset))) + 1

    def __iter__(self) -> Iterator[Any]:
        local = self._local
        for rows in epoch(local.study.train, len(self.dataset), local.rng):
            yield for_user(local.take(rows), local.records.schema)


class OwnRecords(Dataset[Any]):
    def __init__(self, records: Records) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor] | dict[str, Tensor]:
        rows = np.arange(len(self))[index]
        batch = self._records.take(np.atleast_1d(rows))
        own = batch if np.ndim(rows) else {name: values[0] for name, values in batch.items()}
        return for_user(own, self._records.schema)
