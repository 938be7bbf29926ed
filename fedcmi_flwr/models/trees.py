"""Nested tensors, arrays and plain values as named arrays, and back, with no pickle."""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_VALUES = str, int, float, bool, type(None)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}


def _refuse(thing: Any) -> Any:
    raise TypeError(f"a {type(thing).__name__}")


def to_arrays(root: Any, simplify: Callable[[Any], Any] = _refuse) -> dict[str, NDArray[Any]]:
    """Copies of its arrays by number, and its shape as "tree".

    `simplify` turns anything of another kind into these kinds, or raises TypeError.
    """
    arrays: dict[str, NDArray[Any]] = {}
    met: dict[int, tuple[int, Any]] = {}  # so that two names of one list stay so

    def spell(thing: Any) -> list[Any]:
        if type(thing) in _VALUES:  # not an Enum of them, which would come back as its value
            return ["value", thing]
        if id(thing) in met:
            return ["again", met[id(thing)][0]]
        tree = describe(thing)
        met[id(thing)] = len(met), thing
        return tree

    def describe(thing: Any) -> list[Any]:
        kind = type(thing).__name__
        if isinstance(thing, torch.Tensor) and thing.requires_grad and thing.is_leaf:
            return ["trained", spell(thing.detach())]
        if isinstance(thing, torch.Tensor):
            kind, own = str(thing.dtype), thing.detach().cpu()
            thing = (own.float() if own.dtype == torch.bfloat16 else own).numpy()
        if isinstance(thing, np.ndarray | np.generic) and not thing.dtype.hasobject:
            arrays[name := str(len(arrays))] = np.array(thing)
            return ["scalar" if isinstance(thing, np.generic) else kind, name]
        if kind in _SEQUENCES:
            return [kind, list(map(spell, thing))]
        if kind in _MAPPINGS:
            return [kind, [list(map(spell, pair)) for pair in thing.items()]]
        return ["other", spell(simplify(thing))]

    return {"tree": np.frombuffer(json.dumps(spell(root)).encode(), np.uint8), **arrays}


def from_arrays(
    arrays: Mapping[str, NDArray[Any]],
    device: torch.device | None = None,
    rebuild: Callable[[Any], Any] = _refuse,
) -> Any:
    """`rebuild` undoes `simplify`."""
    met: list[Any] = []

    def read(tree: list[Any]) -> Any:
        kind, content = tree
        if kind == "value":
            return content
        if kind == "again":
            return met[content]
        met.append(make(kind, content))
        return met[-1]

    def make(kind: str, content: Any) -> Any:
        if kind == "trained":
            return read(content).requires_grad_()
        if kind == "other":
            return rebuild(read(content))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(read, content))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]((read(key), read(value)) for key, value in content)
        if kind.startswith("torch."):
            dtype = torch.bfloat16 if kind == "torch.bfloat16" else None
            return torch.tensor(arrays[content], dtype=dtype, device=device)
        return arrays[content][()] if kind == "scalar" else arrays[content].copy()

    return read(json.loads(arrays["tree"].tobytes()))
