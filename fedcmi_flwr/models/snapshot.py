"""All that a model keeps, so that it can be put back: nothing may pass from task to task.

It is restored in place, because a copy's hooks and lambdas would still point at the original.
"""

import random
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.study.callables import is_installed

_GENERATORS = random.Random | np.random.RandomState | np.random.Generator | torch.Generator


class Snapshot:
    def __init__(self, model: nn.Module, *, but_not_values_of: Iterable[Tensor]) -> None:
        self._containers: list[tuple[Any, Any]] = []  # each with a shallow copy
        self._tensors: list[tuple[Tensor, Tensor, bool, dict[int, Any]]] = []
        self._values: list[tuple[Any, Any]] = []  # tensors and arrays, each with a copy
        self._generators: list[Any] = []
        skipped = set(map(id, but_not_values_of))
        # TorchScript holds its tensors outside of Python.
        waiting: list[Any] = [model, *model.parameters(), *model.buffers()]
        seen: dict[int, Any] = {}
        while waiting:
            if id(thing := waiting.pop()) not in seen:
                seen[id(thing)] = thing
                waiting += self._keep(thing, with_values=id(thing) not in skipped)

    def _keep(self, thing: Any, *, with_values: bool) -> Iterable[Any]:
        """Remember a thing, and give those that it holds."""
        match thing:
            case dict():
                self._containers.append((thing, dict(thing)))
                return thing.values()
            case list() | set() | deque():
                self._containers.append((thing, list(thing)))
                return thing
            case tuple():
                return thing
            case Tensor() if thing.is_leaf:
                hooks = dict(thing._backward_hooks or {})
                self._tensors.append((thing, thing.data, thing.requires_grad, hooks))
                if with_values and thing.layout == torch.strided and 0 not in thing.stride():
                    self._values.append((thing.data, thing.detach().clone()))
                return [vars(thing)]
            case np.ndarray() if thing.flags.writeable:
                self._values.append((thing, thing.copy()))
            case _ if isinstance(thing, _GENERATORS):
                self._generators.append(thing)
            case nn.Module() | types.SimpleNamespace():
                return [vars(thing)]
            case _ if hasattr(thing, "__dict__") and _is_users_object(thing):
                return [vars(thing)]
        return ()

    def restore(self) -> None:
        for container, contents in self._containers:
            if container or contents:
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(
                    contents
                )
        for tensor, data, requires_grad, hooks in self._tensors:
            tensor.grad = None
            tensor.data = data
            tensor.requires_grad = requires_grad
            if tensor._backward_hooks:
                tensor._backward_hooks.clear()
                tensor._backward_hooks.update(hooks)
        for current, kept in self._values:
            current[...] = kept

    def reseed(self, seed: int) -> None:
        """Give the generators that the model holds a task's own noise."""
        for place, own in enumerate(self._generators):
            rng = np.random.default_rng([seed, place])
            if isinstance(own, np.random.Generator):
                own.bit_generator.state = type(own.bit_generator)(rng.integers(2**32)).state
            else:
                (own.manual_seed if isinstance(own, torch.Generator) else own.seed)(
                    int(rng.integers(2**32))
                )

    def has_moved(self) -> bool:
        """Whether any tensor or array that it keeps has changed, or been replaced."""
        held = (
            (container.get(key), value)
            for container, contents in self._containers
            if isinstance(container, dict)
            for key, value in contents.items()
        )
        replaced = any(now is not kept and isinstance(now, Tensor) for now, kept in held)
        return replaced or self._has_other_values()

    def _has_other_values(self) -> bool:
        return any(((now != kept) & (kept == kept)).any() for now, kept in self._values)


def _is_users_object(thing: Any) -> bool:
    shared = type | types.FunctionType | types.MethodType | types.ModuleType
    module = type(thing).__module__
    return not isinstance(thing, shared) and (
        module.startswith("fedcmi_user") or not is_installed(thing)
    )
