"""The digest by which a ledger recognizes a Python callable. Ledgers hold it, so it must stay."""

import argparse
import dis
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcmi_flwr.errors import LIBRARIES
from fedcmi_flwr.helpers.digests import text_digest

_VALUES = str | bytes | int | float | range | Path | np.generic | None


def callable_digest(function: Any) -> str:
    """The same in every process, and changed by any of the user's code or values that it uses."""
    known: dict[int, tuple[Any, str]] = {}  # holding each thing keeps its id from being reused

    def digest(thing: Any) -> str:
        if isinstance(thing, _VALUES):
            return repr(thing)
        if id(thing) not in known:
            known[id(thing)] = thing, "itself"
            parts = [digest(part) for part in _parts(thing)]
            unordered = isinstance(thing, set | frozenset)
            known[id(thing)] = thing, text_digest(repr(sorted(parts) if unordered else parts))
        return known[id(thing)][1]

    return digest(function)


def is_installed(thing: Any) -> bool:
    module = inspect.getmodule(thing) or inspect.getmodule(type(thing))
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or not file.endswith(".py") or file.startswith(LIBRARIES)


def _parts(thing: Any) -> Iterable[Any]:
    """What a thing consists of. A library's function or class is only its name."""
    match thing:
        case Mapping():
            return thing.items()
        case list() | tuple() | set() | frozenset():
            return thing
        case np.ndarray() if thing.dtype.hasobject:
            return thing.tolist()
        case np.ndarray():
            return thing.shape, hashlib.sha256(thing.tobytes()).hexdigest()
        case functools.partial():
            return thing.func, thing.args, thing.keywords
        case types.MethodType():
            return thing.__func__, thing.__self__
        case staticmethod() | classmethod():
            return [thing.__func__]
        case property():
            return [thing.fget]
        case types.CodeType():  # there may be no source, as for a function typed at a prompt
            return thing.co_code, thing.co_consts, thing.co_names
        case types.SimpleNamespace() | argparse.Namespace():
            return vars(thing).items()
    torch = sys.modules.get("torch")
    if torch and isinstance(thing, torch.Tensor):
        return _tensor_parts(thing, torch)
    if is_installed(thing) and not (torch and isinstance(thing, torch.nn.Module)):
        return [getattr(thing, "__name__", type(thing).__name__)]
    if inspect.ismodule(thing):
        return [inspect.getsource(thing)]
    if inspect.isfunction(thing):
        code, space = thing.__code__, thing.__globals__
        used = [space[name] for name in _globals_read(code) if name in space]
        enclosed = inspect.getclosurevars(thing).nonlocals
        return code, thing.__defaults__, thing.__kwdefaults__, enclosed, used
    if inspect.isclass(thing):
        own = vars(thing).items()
        return thing.__bases__, [v for k, v in own if callable(v) or not k.startswith("__")]
    return type(thing), object.__getstate__(thing)


def _tensor_parts(tensor: Any, torch: Any) -> Iterable[Any]:
    if torch.nn.parameter.is_lazy(tensor):
        return ["lazy"]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return sparse.indices(), sparse.values()
    return tensor.shape, tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def _globals_read(code: types.CodeType) -> Iterator[str]:
    """With those of the functions and classes inside. `self.data` reads no global `data`."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
            yield step.argval
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _globals_read(nested)
