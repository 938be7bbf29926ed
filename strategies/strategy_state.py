"""A Flower strategy's attributes as arrays for a checkpoint, where that takes no pickle."""

import json
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedcmi_flwr.wire.requests import Arrays

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, ArrayRecord, ConfigRecord, MetricRecord)}
_ARRAYS: dict[str, Callable[[NDArray[Any]], Any]] = {
    "ndarray": np.array,
    "scalar": lambda array: array[()],
    "Tensor": torch.tensor,
    "Array": Array,
}


class Keepable:
    """Made while a strategy is new, since the functions that it then holds need no keeping."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._fixed: list[Any] = []
        self._collect(root)

    def to_arrays(self, root: dict[str, Any]) -> Arrays | None:
        """None if anything in it is of a kind that cannot be kept."""
        arrays: dict[str, NDArray[Any]] = {}
        try:
            tree = json.dumps(self._spell(root, arrays))
        except TypeError:
            return None
        return {"tree": np.array(tree), **arrays}

    def from_arrays(self, arrays: Arrays) -> Any:
        """Put the strategies' attributes back, in place, and give the root."""
        return self._read(json.loads(str(arrays["tree"])), arrays)

    def _collect(self, thing: Any) -> None:
        if isinstance(thing, Strategy) or _is_stateless(thing):
            self._fixed.append(thing)
        inside = vars(thing) if isinstance(thing, Strategy) else thing
        for part in inside.values() if type(inside) is dict else ():
            if not any(part is own for own in self._fixed if isinstance(own, Strategy)):
                self._collect(part)

    def _spell(self, thing: Any, arrays: dict[str, NDArray[Any]]) -> Any:
        kind = "scalar" if isinstance(thing, np.generic) else type(thing).__name__
        if kind in _ARRAYS:
            array = np.array(
                thing.detach().cpu()
                if kind == "Tensor"
                else thing.numpy()
                if kind == "Array"
                else thing
            )
            if array.dtype.hasobject:
                raise TypeError
            arrays[name := str(len(arrays))] = array
            return [kind, name]
        if isinstance(thing, str | int | float | None):
            return ["value", thing]
        if kind in _SEQUENCES:
            return [kind, [self._spell(part, arrays) for part in thing]]
        if kind in _MAPPINGS:
            return [kind, [[self._spell(part, arrays) for part in pair] for pair in thing.items()]]
        for place, own in enumerate(self._fixed):
            if own is thing:
                return [
                    "fixed",
                    [place, self._spell(vars(own), arrays) if isinstance(own, Strategy) else None],
                ]
        raise TypeError

    def _read(self, tree: Any, arrays: Arrays) -> Any:
        kind, content = tree
        if kind in _ARRAYS:
            return _ARRAYS[kind](arrays[content])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self._read(part, arrays) for part in content)
        if kind in _MAPPINGS:
            pairs = ([self._read(part, arrays) for part in pair] for pair in content)
            return _MAPPINGS[kind](dict(pairs))
        if kind == "fixed":
            own, attributes = self._fixed[content[0]], content[1]
            if attributes:
                own.__dict__ = self._read(attributes, arrays)
            return own
        return content


def _is_stateless(thing: Any) -> bool:
    """A closure, or an object that can be called, may hold state that we cannot see."""
    plain = isinstance(thing, types.FunctionType) and not thing.__closure__
    return plain or isinstance(thing, type | types.BuiltinFunctionType)
