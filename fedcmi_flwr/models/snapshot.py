"""All that a model keeps, so that it can be put back: nothing may pass from task to task.

It is restored in place, because a copy's hooks and lambdas would still point at the original.
"""

import argparse
import functools
import pickle
import random
import types
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.helpers.digests import tensor_bytes
from fedcmi_flwr.helpers.libraries import library_of_module

# A container is read and written by these types' methods, since a subclass may forbid changes.
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_MAPPINGS = (OrderedDict, dict)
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

    def __init__(self, model: nn.Module, but_not_values_of: Iterable[Tensor] = ()) -> None:
        self._empty: list[Any] = []  # plain containers, as most of a layer's dicts of hooks are
        self._containers: list[tuple[Any, Any, list[Any]]] = []  # with its type and its contents
        self._slots: list[tuple[Any, Any, Any]] = []  # object, descriptor, value
        self._tensors: list[tuple[Tensor, Tensor, bool, dict[int, Any]]] = []
        self._values: list[tuple[Any, Any]] = []  # tensors and arrays, each with a copy
        self._generators: list[Any] = []
        self._skipped = set(map(id, but_not_values_of))
        waiting: list[Any] = [model]
        seen: dict[int, Any] = {}
        while waiting:
            thing = waiting.pop()
            if type(thing) in _CONTAINERS and not thing:
                self._empty.append(thing)
            elif type(thing) not in _IMMUTABLE and id(thing) not in seen:
                seen[id(thing)] = thing
                waiting += self._keep(thing)

    def _keep(self, thing: Any) -> Iterator[Any]:
        """Remember one object, and yield those that it holds."""
        kind, slots, has_dict = _structure(type(thing))  # type: ignore[arg-type]
        if has_dict:
            yield vars(thing)
        for slot in slots:
            self._slots.append((thing, slot, value := _value_of(slot, thing)))
            yield value
        if kind:
            self._containers.append((thing, kind, _contents(thing, kind)))
            yield from _objects_in(thing, kind)
        elif isinstance(thing, Tensor) and thing.is_leaf and not nn.parameter.is_lazy(thing):
            hooks = dict(thing._backward_hooks or {})
            self._tensors.append((thing, data := thing.data, thing.requires_grad, hooks))
            if id(thing) not in self._skipped and _is_writable(data):
                self._values.append((data, data.clone()))
        elif isinstance(thing, tuple):
            yield from thing
        elif isinstance(thing, torch.jit.ScriptModule):  # which holds its tensors outside of Python
            yield from (*thing.parameters(), *thing.buffers())
        elif isinstance(thing, np.ndarray) and thing.flags.writeable:
            self._values.append((thing, thing.copy()))
            yield from thing.flat if thing.dtype == object else ()
        elif isinstance(thing, _GENERATORS) and not isinstance(thing, random.SystemRandom):
            self._generators.append(thing)

    def restore(self) -> None:
        """Put everything back as it was, and drop all gradients."""
        for container in filter(None, self._empty):
            container.clear()
        for container, kind, contents in self._containers:
            kind.clear(container)
            if kind is OrderedDict:  # whose `update` would call a subclass's methods
                for key, value in contents:
                    kind.__setitem__(container, key, value)
            else:
                (kind.update if kind in (dict, set) else kind.extend)(container, contents)
        for thing, slot, value in self._slots:
            slot.__set__(thing, value)
            if value is _UNSET:
                slot.__delete__(thing)
        for tensor, data, requires_grad, hooks in self._tensors:
            tensor.grad = None
            tensor.data = data
            tensor.requires_grad = requires_grad
            if current := tensor._backward_hooks:
                current.clear()
                current.update(hooks)
        if self._values:
            with torch.inference_mode():  # a tensor that was made in it can only be written in it
                for values, kept in self._values:
                    values[...] = kept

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
        for generator in torch.default_generator, *torch.cuda.default_generators, *self._generators:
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
            current = list(_objects_in(container, kind))
            if len(current) != len(contents):
                return True
            held = [value for _, value in contents] if kind in _MAPPINGS else contents
            pairs += zip(current, held, strict=True)
        if any(self._empty) or any(a is not b and id(b) not in replaceable for a, b in pairs):
            return True
        return not all(are_identical(current, kept) for current, kept in self._values)


def are_identical(one: Any, other: Any) -> bool:
    """Return whether two tensors, or two arrays, are the same to the bit."""
    if isinstance(one, np.ndarray):
        return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
    return not differs(one, other)


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Tell whether two tensors differ in any bit, as a flag that stays on their device."""
    is_alike = one.dtype == other.dtype and one.shape == other.shape
    one, other = tensor_bytes(one), tensor_bytes(other).to(one.device)
    if not is_alike or one.shape != other.shape:
        return one.new_ones((), dtype=torch.bool)
    with suppress(RuntimeError):  # eight bytes at a time are much quicker, if they line up
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.tensor(not torch.equal(one, other)) if one.is_cpu else (one != other).any()


@functools.lru_cache(maxsize=1024)
def _structure(kind: type) -> tuple[Any, list[Any], bool]:
    """Return a class's base among the containers, the slots to keep, and whether to keep a dict."""
    base = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    is_users = not issubclass(kind, _CODE) and not library_of_module(kind.__module__)
    if not (is_users or issubclass(kind, _HOLDERS)):
        return base, [], False
    members = (m for cls in kind.__mro__ if "__slots__" in vars(cls) for m in vars(cls).values())
    slots = [member for member in members if isinstance(member, types.MemberDescriptorType)]
    return base, slots, bool(kind.__dictoffset__)


def _contents(container: Any, kind: Any) -> list[Any]:
    return list(kind.items(container) if kind in _MAPPINGS else kind.__iter__(container))


def _objects_in(container: Any, kind: Any) -> Iterable[Any]:
    return kind.values(container) if kind in _MAPPINGS else kind.__iter__(container)


def _is_writable(tensor: Tensor) -> bool:
    """Return whether each of its values has a place of its own in memory."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return all(step or size < 2 for size, step in axes)


def _value_of(slot: Any, thing: Any) -> Any:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return _UNSET
