"""A user's `train(model, loader, ...)` as a method."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedcmi_flwr.clients.methods.local import Local, cuts, epoch
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.records import Records, for_user
from fedcmi_flwr.study.code import where

OFFERED = ("epochs", "lr", "device", "round", "config", "state", "send", "received", "optimizer")
# Other usual spellings.
_SYNONYMS = {
    "learning_rate": "lr",
    "local_epochs": "epochs",
    "num_epochs": "epochs",
    "server_round": "round",
}


@dataclass(frozen=True)
class OwnFunction:
    function: Callable[..., Any]
    options: Mapping[str, Any]
    names: Mapping[str, str]  # its own arguments, with those of OFFERED that they ask for

    @classmethod
    def of(cls, function: Callable[..., Any], options: Mapping[str, Any], key: str) -> Self:
        signature = inspect.signature(function)
        later = list(signature.parameters)[2:]
        meant = {name: _SYNONYMS.get(name, name) for name in later if name not in options}
        names = {name: offered for name, offered in meant.items() if offered in OFFERED}
        try:
            signature.bind("model", "loader", **names, **options)
        except TypeError as error:
            raise InputError(
                f"{key}: {where(function)} cannot be called: {error}. It gets the model and the "
                f"loader, and by name any of {', '.join(OFFERED)} and its method.options."
            ) from None
        return cls(function, options, names)

    @property
    def asks(self) -> tuple[str, ...]:
        return tuple(self.names.values())

    def __call__(self, local: Local) -> None:
        offered = vars(local) | {"device": local.records.device, "config": dict(local.config)}
        if "optimizer" in self.asks:
            make = local.make_optimizer or torch.optim.SGD
            offered["optimizer"] = make(list(local.parameters.values()), local.lr)
        asked = {name: offered[meant] for name, meant in self.names.items()}
        # Its options are copied, or a list among them could pass something to the next task.
        self.function(local.model, Loader(local), **asked, **copy.deepcopy(self.options))


class Loader(DataLoader[Any]):
    """Each pass has the batches of a built-in epoch, without collating them record by record."""

    def __init__(self, local: Local) -> None:
        size = local.study.train.batch_size
        super().__init__(
            OwnRecords(local.records), len(local.records) if size == "full" else size, shuffle=True
        )
        self._local = local

    def __len__(self) -> int:
        return len(cuts(self._local.study.train, len(self._local.records))) + 1

    def __iter__(self) -> Any:
        local = self._local
        for rows in epoch(local.study.train, len(self._local.records), local.rng):
            yield for_user(local.take(rows), local.records.schema)


class OwnRecords(Dataset[Any]):
    def __init__(self, records: Records) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> list[Tensor] | dict[str, Tensor]:
        rows = np.arange(len(self))[index]
        batch = self._records.take(np.atleast_1d(rows))
        own = batch if np.ndim(rows) else {name: values[0] for name, values in batch.items()}
        return for_user(own, self._records.schema)
