"""Nested tensors, arrays and plain values as named arrays, and back, with no pickle."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedcmi_flwr.models.transfers import upload

_VALUES = str, int, float, bool, type(None)
_SEQUENCES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)
}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}  # of a defaultdict


def _refuse(thing: Any) -> Any:
    raise TypeError(f"a {type(thing).__name__}")


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Copy a tensor to an array. numpy lacks bfloat16, which becomes float32."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else None
    return tensor.detach().to("cpu", dtype, copy=True).numpy()


def to_arrays(
    root: Any,
    simplify: Callable[[Any], Any] = _refuse,
    copy: Callable[[torch.Tensor], NDArray[Any]] = to_numpy,
) -> dict[str, NDArray[Any]]:
    """Return copies of the arrays in `root` by number, and its structure as "tree".

    Args:
        simplify: Turns anything of another kind into these kinds, or raises TypeError.
        copy: Copies a tensor to an array.
    """
    arrays: dict[str, NDArray[Any]] = {}
    met: dict[int, tuple[int, Any]] = {}  # so that two names of one list stay so

    def encode(thing: Any) -> list[Any]:
        if type(thing) in _VALUES:  # not an Enum of them, which would come back as its value
            return ["value", thing]
        if id(thing) in met:
            return ["again", met[id(thing)][0]]
        tree = encode_new(thing)
        met[id(thing)] = len(met), thing
        return tree

    def encode_new(thing: Any) -> list[Any]:
        kind = type(thing).__name__
        if isinstance(thing, torch.Tensor) and thing.requires_grad and thing.is_leaf:
            return ["trained", encode(thing.detach())]
        if isinstance(thing, torch.Tensor) and thing.is_sparse:  # momentum of sparse gradients
            thing = thing.coalesce()
            return ["sparse", encode((thing.indices(), thing.values(), thing.shape))]
        if isinstance(thing, torch.Tensor):
            arrays[name := str(len(arrays))] = copy(thing)
            return [str(thing.dtype), name]
        if isinstance(thing, np.ndarray | np.generic) and not thing.dtype.hasobject:
            arrays[name := str(len(arrays))] = np.array(thing)
            return ["scalar" if isinstance(thing, np.generic) else kind, name]
        if type(thing) in _SEQUENCES.values():
            return [kind, list(map(encode, thing))]
        if type(thing) in _MAPPINGS.values():
            return [kind, [list(map(encode, pair)) for pair in thing.items()]]
        factory: Any = thing.default_factory if type(thing) is defaultdict else None
        if factory in _FACTORIES.values():
            return [kind, encode((factory.__name__, dict(thing)))]
        if type(thing) is deque:
            return [kind, encode((list(thing), thing.maxlen))]
        return ["other", encode(simplify(thing))]

    return {"tree": np.frombuffer(json.dumps(encode(root)).encode(), np.uint8), **arrays}


def from_arrays(
    arrays: Mapping[str, NDArray[Any]],
    device: torch.device | None = None,
    rebuild: Callable[[Any], Any] = _refuse,
) -> Any:
    """Undo `to_arrays`.

    Args:
        device: Where tensors are made.
        rebuild: Undoes `simplify`.
    """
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
        if kind == "sparse":
            return torch.sparse_coo_tensor(*read(content), check_invariants=True)
        if kind == "defaultdict":
            factory, entries = read(content)
            return defaultdict(_FACTORIES[factory], entries)
        if kind == "deque":
            return deque(*read(content))
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([read(part) for part in content])
        if kind in _MAPPINGS:
            return _MAPPINGS[kind]({read(key): read(value) for key, value in content})
        if kind.startswith("torch."):
            dtype = torch.bfloat16 if kind == "torch.bfloat16" else None
            tensor = torch.tensor(arrays[content], dtype=dtype)
            return upload(tensor, device or tensor.device)
        return arrays[content][()] if kind == "scalar" else arrays[content].copy()

    return read(json.loads(arrays["tree"].tobytes()))
