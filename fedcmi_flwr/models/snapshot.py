"""All that a model keeps, so that it can be put back: nothing may pass from task to task.

It is restored in place, because a copy's hooks and lambdas would still point at the original.
"""

import argparse
import pickle
import random
import types
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.helpers.digests import tensor_bytes
from fedcmi_flwr.helpers.libraries import library_of_module

# A container is read and written by these types' methods, since a subclass may forbid changes.
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_GENERATORS = random.Random | np.random.RandomState | np.random.Generator | torch.Generator
# Of libraries' objects only these are entered. A logger or a file's writer is not the model's.
_HOLDERS = (nn.Module, Tensor, types.SimpleNamespace, argparse.Namespace, UserDict, UserList)
_CODE = type | types.FunctionType | types.ModuleType
_IMMUTABLE = {str, int, float, bool, types.NoneType}
_UNSET = object()


class Snapshot:
    """A model's attributes, tensors and arrays, and those of the objects that it holds.

    Args:
        but_not_values_of: Tensors whose values are not copied, as the caller sees to them.
    """

    def __init__(self, model: nn.Module, *, but_not_values_of: Iterable[Tensor] = ()) -> None:
        self._containers: list[tuple[Any, Any, Any]] = []  # with its type and its contents
        self._slots: list[tuple[Any, Any, Any]] = []  # object, descriptor, value
        self._tensors: list[tuple[Tensor, Tensor, bool, dict[int, Any]]] = []
        self._values: list[tuple[Any, Any]] = []  # tensors and arrays, each with a copy
        self._generators: list[Any] = []
        skipped = set(map(id, but_not_values_of))
        # TorchScript holds its tensors outside of Python.
        waiting: list[Any] = [model, *model.parameters(), *model.buffers()]
        seen: dict[int, Any] = {}
        while waiting:
            thing = waiting.pop()
            if type(thing) in _IMMUTABLE or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if type(thing) in _CONTAINERS:  # as most things are
                waiting += self._keep_container(thing, type(thing))
                continue
            waiting += self._keep_contents(thing, with_values=id(thing) not in skipped)
            if _has_attributes_to_keep(type(thing)):
                waiting += self._keep_attributes(thing)

    def _keep_container(self, container: Any, kind: type) -> Iterable[Any]:
        contents = _contents(container, kind)
        self._containers.append((container, kind, contents))
        return _objects_in(contents)

    def _keep_contents(self, thing: Any, *, with_values: bool) -> Iterable[Any]:
        """Remember what is in a container, tensor or array, and return the objects in it."""
        if isinstance(thing, _CONTAINERS):
            kind = next(kind for kind in _CONTAINERS if isinstance(thing, kind))
            return self._keep_container(thing, kind)
        if isinstance(thing, tuple):
            return thing
        if isinstance(thing, Tensor) and thing.is_leaf and not nn.parameter.is_lazy(thing):
            hooks = dict(thing._backward_hooks or {})
            self._tensors.append((thing, thing.data, thing.requires_grad, hooks))
            if with_values and _is_writable(thing):
                self._values.append((thing.data, thing.detach().clone()))
        elif isinstance(thing, np.ndarray) and thing.flags.writeable:
            self._values.append((thing, thing.copy()))
            return thing.flat if thing.dtype == object else ()
        elif isinstance(thing, _GENERATORS) and not isinstance(thing, random.SystemRandom):
            self._generators.append(thing)
        return ()

    def _keep_attributes(self, thing: Any) -> list[Any]:
        """Remember an object's slots, and return their values and its `__dict__`."""
        slots = [(thing, slot, _value_of(slot, thing)) for slot in _slots_of(type(thing))]
        self._slots += slots
        values = [value for _, _, value in slots]
        return [*values, vars(thing)] if type(thing).__dictoffset__ else values

    def restore(self) -> None:
        """Put everything back as it was, and drop all gradients."""
        for container, kind, contents in self._containers:
            if contents or kind.__len__(container):
                _refill(container, kind, contents)
        for thing, slot, value in self._slots:
            slot.__set__(thing, value)
            if value is _UNSET:
                slot.__delete__(thing)
        for tensor, data, requires_grad, hooks in self._tensors:
            tensor.grad = None
            tensor.data = data
            tensor.requires_grad = requires_grad
            if tensor._backward_hooks:
                tensor._backward_hooks.clear()
                tensor._backward_hooks.update(hooks)
        with torch.inference_mode():  # a tensor that was made in it can only be written in it
            for current, kept in self._values:
                current[...] = kept

    def reseed(self, seed: int) -> None:
        """Seed the generators that the model holds, each differently."""
        for place, generator in enumerate(self._generators):
            number = int(np.random.default_rng([seed, place]).integers(2**32))
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(number).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(number)
            else:
                generator.seed(number)

    def generator_states(self) -> bytes:
        """Return the present state of the global generators and of those that the model holds."""
        states: list[Any] = [random.getstate(), np.random.get_state()]  # noqa: NPY002
        for generator in torch.default_generator, *self._generators:
            is_torch = isinstance(generator, torch.Generator)
            states.append(generator.get_state().numpy() if is_torch else generator)
        return pickle.dumps(states)

    def has_changed(self, except_for: Iterable[Tensor] = ()) -> bool:
        """Return whether the model holds anything new, or other values.

        Args:
            except_for: Tensors that may have been replaced.
        """
        replaceable = set(map(id, except_for))
        pairs = [(_value_of(slot, thing), value) for thing, slot, value in self._slots]
        for container, kind, contents in self._containers:
            current = _contents(container, kind)
            if len(current) != len(contents):
                return True
            pairs += zip(_objects_in(current), _objects_in(contents), strict=True)
        if any(new is not old and id(old) not in replaceable for new, old in pairs):
            return True
        return not all(are_identical(current, kept) for current, kept in self._values)


def are_identical(one: Any, other: Any) -> bool:
    """Return whether two tensors, or two arrays, are the same to the bit."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    if isinstance(one, np.ndarray):
        return one.tobytes() == other.tobytes()
    one, other = tensor_bytes(one), tensor_bytes(other)
    with suppress(RuntimeError):  # eight bytes at a time are much quicker, if they line up
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other.to(one.device))


def _contents(container: Any, kind: Any) -> dict[Any, Any] | list[Any]:
    if kind in (dict, OrderedDict):
        return dict(kind.items(container)) if kind.__len__(container) else {}
    return list(kind.__iter__(container))


def _objects_in(contents: dict[Any, Any] | list[Any]) -> Iterable[Any]:
    return contents.values() if isinstance(contents, dict) else contents


def _refill(container: Any, kind: Any, contents: Any) -> None:
    kind.clear(container)
    if kind is OrderedDict:  # whose `update` would call a subclass's methods
        for key, value in contents.items():
            kind.__setitem__(container, key, value)
    elif kind in (dict, set):
        kind.update(container, contents)
    else:
        kind.extend(container, contents)


def _is_writable(tensor: Tensor) -> bool:
    """Return whether each of its values has a place of its own in memory."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return all(step or size < 2 for size, step in axes)


def _has_attributes_to_keep(kind: type) -> bool:
    if issubclass(kind, _HOLDERS):
        return True
    return not issubclass(kind, _CODE) and not library_of_module(kind.__module__)


def _slots_of(kind: type) -> list[Any]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _value_of(slot: Any, thing: Any) -> Any:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return _UNSET
