"""A user's `train(model, loader, ...)` as a method."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedcmi_flwr.clients.methods.local import Local, cuts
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
    looked_up: set[str | None] = field(default_factory=set)  # in `config`; None stands for all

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

    @property
    def reads(self) -> frozenset[str] | None:
        """The keys of a strategy's config that have reached it so far, or None if all have."""
        if None in self.looked_up:
            return None
        takes_rate = "lr" in self.asks or "optimizer" in self.asks
        return frozenset({*filter(None, self.looked_up), *["lr"] * takes_rate})

    def __call__(self, local: Local) -> None:
        config = Config(local.config, lr=local.lr)
        config.looked_up = self.looked_up
        offered = vars(local) | {"device": local.records.device, "config": config}
        if "optimizer" in self.asks:
            make = local.make_optimizer or torch.optim.SGD
            offered["optimizer"] = make(list(local.parameters.values()), local.lr)
        asked = {name: offered[meant] for name, meant in self.names.items()}
        # Its options are copied, or a list among them could pass something to the next task.
        self.function(local.model, Loader(local), **asked, **copy.deepcopy(self.options))


class Config(dict[str, Any]):
    """A dict that notes what is asked of it, so that a key that nobody reads gets a warning."""

    looked_up: set[str | None]

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self.looked_up.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Any:
        self.looked_up.add(None)
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "copy", "pop", "setdefault"):
            self.looked_up.add(None)
        return super().__getattribute__(name)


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
        for batch in self._local.passes(1):
            yield for_user(batch, self._local.records.schema)


class OwnRecords(Dataset[Any]):
    def __init__(self, records: Records) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getattr__(self, name: str) -> Any:
        """Such as torchvision's `targets`."""
        raise AttributeError(
            f"loader.dataset has no `{name}`. It offers len() and indexing, by a number, a slice "
            "or a list, and gives what a batch holds: `x, y = loader.dataset[:]` has all of this "
            "client's training records, and with data.batch it is a dict"
        )

    def __getitem__(self, index: Any) -> list[Tensor] | dict[str, Tensor]:
        # numpy would take a tensor of one value for a number.
        rows = np.arange(len(self))[index.cpu().numpy() if isinstance(index, Tensor) else index]
        batch = for_user(self._records.take(np.atleast_1d(rows)), self._records.schema)
        if np.ndim(rows):
            return batch
        if isinstance(batch, dict):
            return {key: values[0] for key, values in batch.items()}
        return [values[0] for values in batch]
