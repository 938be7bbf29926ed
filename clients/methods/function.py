"""A user's `train(model, loader, ...)` as a method."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedcmi_flwr.clients.batches import batch_count
from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.clients.methods.returned import load_returned
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.records import for_user
from fedcmi_flwr.study.code import where
from fedcmi_flwr.study.keys import Study

# Arguments that stand for study keys. One with a default keeps it, unless such a key is given.
SETTINGS = {
    "epochs": ("train.epochs",),
    "lr": ("train.lr",),
    "batch_size": ("train.batch_size",),
    "optimizer": ("optimizer.name", "optimizer.options"),
}
OFFERED = (*SETTINGS, "client", "device", "round", "config", "state", "send", "received")
_SYNONYMS = {
    "learning_rate": "lr",
    "local_epochs": "epochs",
    "num_epochs": "epochs",
    "server_round": "round",
}


class UserFunction:
    """Calls a user's function with the arguments that it asks for, and uses what it returns.

    Args:
        options: Further arguments, by name.
        key: The study key that names the function, for messages.
    """

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any], study: Study, key: str
    ) -> None:
        self._function, self._options, self._key = function, options, key
        self._looked_up: set[str | None] = set()  # in `config`; None stands for every key
        signature = inspect.signature(function)
        self._meanings: dict[str, str] = {}  # by argument that we fill, its name in OFFERED
        self._default_rates: dict[str, Any] = {}  # by argument, if the study gives no rate
        for name, parameter in list(signature.parameters.items())[2:]:
            meaning = _SYNONYMS.get(name, name)
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if meaning not in OFFERED or name in options or is_variadic:
                continue
            has_default = parameter.default is not parameter.empty
            if not has_default or meaning not in SETTINGS or _is_given(meaning, study):
                self._meanings[name] = meaning
            elif meaning == "lr":
                self._default_rates[name] = parameter.default
        if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            reached = {*self.asks, *options}
            if self._has_rate or "config" in reached:
                reached.add("lr")
            unreached = (name for name in ("epochs", "lr", "optimizer") if name not in reached)
            self._meanings |= {name: name for name in unreached if _is_given(name, study)}
        try:
            signature.bind("model", "loader", **self._meanings, **options)
        except TypeError as error:
            raise InputError(
                f"{key}: {where(function)} cannot be called: {error}. It gets the model and the "
                f"loader, and by name any of {', '.join(OFFERED)} and its method.options."
            ) from None

    @property
    def asks(self) -> set[str]:
        """Those of OFFERED that it is given."""
        return set(self._meanings.values())

    @property
    def reads(self) -> frozenset[str] | None:
        """The keys of a strategy's config that have reached it so far, or None if all have."""
        if None in self._looked_up:
            return None
        keys = frozenset(filter(None, self._looked_up))
        return keys | {"lr"} if self._has_rate else keys

    @property
    def _has_rate(self) -> bool:
        return bool(self._default_rates or self.asks & {"lr", "optimizer"})

    def __call__(self, local: Local) -> None:
        loader = Loader(local)
        offered = vars(local) | {
            "device": local.records.device,
            "batch_size": loader.batch_size,
            "config": _Config({**local.config, "lr": local.lr}, self._looked_up),
            "optimizer": local.new_optimizer() if "optimizer" in self.asks else None,
        }
        arguments = {name: offered[meaning] for name, meaning in self._meanings.items()}
        arguments |= {name: local.rate(rate) for name, rate in self._default_rates.items()}
        # Its options are copied, or a list among them could pass something to the next task.
        options = {name: copy.deepcopy(value) for name, value in self._options.items()}
        returned = self._function(local.model, loader, **arguments, **options)
        load_returned(local.model, returned, self._key)


def _is_given(setting: str, study: Study) -> bool:
    return any(map(study.gives, SETTINGS[setting]))


class _Config(dict[str, Any]):
    """A dict that notes what is asked of it, so that a key that nobody reads can be refused."""

    def __init__(self, values: Any = (), looked_up: set[str | None] | None = None) -> None:
        super().__init__(values)
        self._looked_up = set() if looked_up is None else looked_up

    def __getitem__(self, key: str) -> Any:
        self._looked_up.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._looked_up.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._looked_up.add(key)
        return super().get(key, default)

    def __iter__(self) -> Any:
        self._looked_up.add(None)
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("keys", "values", "items", "copy", "pop", "setdefault"):
            self._looked_up.add(None)
        return super().__getattribute__(name)


class Loader(DataLoader[Any]):
    """Gives the batches of a built-in epoch in each pass, without collating record by record."""

    def __init__(self, local: Local) -> None:
        size = local.study.train.batch_size
        vars(self).update(_local=local, batch_size=len(local.records) if size == "full" else size)

    def __getattr__(self, name: str) -> Any:
        """Make the rest of a DataLoader on first use, since that takes as long as a small step."""
        if name.startswith("__") or "dataset" in vars(self):
            raise AttributeError(f"the loader has no `{name}`")
        super().__init__(TrainingSet(self._local), self.batch_size, shuffle=True)
        return getattr(self, name)

    def __len__(self) -> int:
        return batch_count(self._local.study.train, len(self._local.records))

    def __iter__(self) -> Any:
        for batch in self._local.batches(1):
            yield for_user(batch, self._local.records.schema)


class TrainingSet(Dataset[Any]):
    """One client's training records, as `loader.dataset`."""

    def __init__(self, local: Local) -> None:
        self._records, self._take = local.records, local.take_transformed

    def __len__(self) -> int:
        return len(self._records)

    def __getattr__(self, name: str) -> Any:
        """Explain what there is in place of an attribute such as torchvision's `targets`."""
        raise AttributeError(
            f"loader.dataset has no `{name}`. It offers len() and indexing, by a number, a slice "
            "or a list, and gives what a batch holds: `x, y = loader.dataset[:]` has all of this "
            "client's training records, and with data.batch it is a dict"
        )

    def __getitem__(self, index: Any) -> list[Tensor] | dict[str, Tensor]:
        # numpy would take a tensor of one value for a number.
        rows = np.arange(len(self))[index.cpu().numpy() if isinstance(index, Tensor) else index]
        batch = for_user(self._take(np.atleast_1d(rows)), self._records.schema)
        if np.ndim(rows):
            return batch
        if isinstance(batch, dict):
            return {key: values[0] for key, values in batch.items()}
        return [values[0] for values in batch]
