"""Short hashes of text, files and Python callables, by which a ledger recognizes its study."""

import argparse
import dis
import functools
import hashlib
import inspect
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_VALUES = str | bytes | int | float | range | Path | np.generic | None
LONGEST = 2**20  # each level doubles the backslashes of the one below, so this cuts that short


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def code_digest(thing: Any) -> str:
    """The same in every process, and changed by any of the user's code or values that is used."""
    return text_digest(_describe(thing, ()))


def _describe(thing: Any, within: tuple[int, ...]) -> str:
    # Ledgers store these digests. Describe anything new only where it is present.
    def inner(*parts: Any) -> str:
        text = repr([_describe(part, (*within, id(thing))) for part in parts])
        return text_digest(text) if len(text) > LONGEST else text

    if isinstance(thing, _VALUES):
        return repr(thing)
    if id(thing) in within:
        return "itself"
    if isinstance(thing, functools.partial):
        return inner(thing.func, thing.args, thing.keywords)
    if isinstance(thing, Mapping):
        return inner(*thing.items())
    if isinstance(thing, list | tuple):
        return inner(*thing)
    if isinstance(thing, set | frozenset):
        return repr(sorted(map(inner, thing)))
    if _is_tensor(thing):
        return inner(thing.detach().cpu().double().numpy())
    if isinstance(thing, np.ndarray):
        content = (
            thing.tolist() if thing.dtype.hasobject else hashlib.sha256(thing.tobytes()).hexdigest()
        )
        return inner(thing.shape, content)
    if inspect.iscode(thing):  # there may be no source, as for a function typed at a prompt
        return thing.co_code.hex() + inner(thing.co_consts, thing.co_names)
    if _is_installed(thing) and not _holds_settings(thing):
        return getattr(thing, "__name__", type(thing).__name__)
    if inspect.ismodule(thing):
        return inspect.getsource(thing)
    if inspect.isfunction(thing):
        extras = filter(None, [thing.__kwdefaults__])
        nonlocals = inspect.getclosurevars(thing).nonlocals
        return inner(thing.__code__, thing.__defaults__, nonlocals, _globals(thing), *extras)
    if inspect.isclass(thing):
        methods = [value for value in vars(thing).values() if inspect.isfunction(value)]
        others = {
            name: getattr(value, "__func__", None) or getattr(value, "fget", value)
            for name, value in vars(thing).items()
            if not name.startswith(("__", "_abc_")) and not inspect.isfunction(value)
        }
        return inner(thing.__bases__, methods, *filter(None, [others]))
    whole = inner(type(thing), getattr(thing, "__dict__", None))
    return text_digest(whole) if _holds_settings(thing) else whole  # models nest deeply


def _globals(function: types.FunctionType) -> dict[str, Any]:
    """The globals that it uses. A notebook's `data` is not used by writing `self.data`."""
    space, code = function.__globals__, function.__code__
    loaded = [*_loads(code)]
    return {
        name: space[name]
        for name in (*code.co_names, *loaded)
        if name in space and name in (code.co_names if _is_library(space[name]) else loaded)
    }


def _loads(code: types.CodeType) -> Iterator[str]:
    """The global names that some code reads, with the functions and classes inside it."""
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
            yield step.argval
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _loads(nested)


def _is_library(value: Any) -> bool:
    named = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return named and _is_installed(value)


def _is_tensor(thing: Any) -> bool:
    return "torch" in sys.modules and isinstance(thing, sys.modules["torch"].Tensor)


def _holds_settings(thing: Any) -> bool:
    """A library's object that the user fills in: a namespace, or a model to copy."""
    is_model = hasattr(thing, "state_dict") and not isinstance(thing, type)
    return is_model or isinstance(thing, types.SimpleNamespace | argparse.Namespace)


def _is_installed(thing: Any) -> bool:
    module = inspect.getmodule(thing) or inspect.getmodule(type(thing))
    if module is None or module.__name__ == "__main__":
        return False
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    file = getattr(module, "__file__", None)
    return file is None or not file.endswith(".py") or file.startswith(libraries)
