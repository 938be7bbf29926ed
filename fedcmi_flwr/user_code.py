"""A user's model or strategy factory: finding it, carrying it to other processes, calling it."""

import base64
import functools
import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study import Section


class Code(Section):
    """What a process needs to call a factory without the user's files."""

    digest: str  # changes when the factory does
    source: str | None = None  # of `file.py:build`
    packed: str | None = (
        None  # a Python callable, packed by this program and never read from a file
    )


def is_reference(name: str) -> bool:
    return ":" in name


def read_code(reference: str, key: str) -> Code:
    """The code behind `file.py:build` or `module:build`. `key` names the study key in errors."""
    place = reference.rpartition(":")[0]
    if not place.endswith(".py"):
        return Code(digest=_digest(_describe(inspect.getmodule(factory(reference, None, key)))))
    try:
        source = Path(place).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{key}: cannot read {place}: {error}") from None
    return Code(digest=_digest(source), source=source)


def pack_code(function: Callable[..., Any]) -> Code:
    packed = base64.b64encode(cloudpickle.dumps(function)).decode()
    return Code(digest=_digest(_describe(function)), packed=packed)


def factory(reference: str, code: Code | None, key: str) -> Callable[..., Any]:
    place, _, attribute = reference.rpartition(":")
    try:
        if code and code.packed:
            return cloudpickle.loads(base64.b64decode(code.packed))
        if code and code.source is not None:
            return getattr(_execute(place, code.source), attribute)
        if str(Path.cwd()) not in sys.path:  # a console script does not look in the shell's folder
            sys.path.append(str(Path.cwd()))
        return getattr(importlib.import_module(place), attribute)
    except Exception as error:
        raise InputError(f"{key}: cannot load {reference}: {explain(error)}") from error


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


@functools.cache
def _execute(file: str, source: str) -> types.ModuleType:
    module = types.ModuleType(f"fedcmi_user_{_digest(source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    if str(Path(file).parent) not in sys.path:  # so that it can import its neighbours
        sys.path.append(str(Path(file).parent))
    exec(compile(source, file, "exec"), vars(module))
    return module


def _describe(thing: Any) -> str:
    """Text that is the same in every process, and differs between two factories."""
    if isinstance(thing, functools.partial):
        return _describe([thing.func, thing.args, sorted(thing.keywords.items())])
    if isinstance(thing, list | tuple):
        return repr([_describe(item) for item in thing])
    if isinstance(thing, str | int | float | None):
        return repr(thing)
    try:
        text = inspect.getsource(thing)
    except (OSError, TypeError):  # typed at a prompt, or not code at all
        text = getattr(thing, "__qualname__", type(thing).__qualname__)
    if inspect.isfunction(thing):
        captured = inspect.getclosurevars(thing)
        values = [*captured.nonlocals.values(), *captured.globals.values(), thing.__defaults__]
        plain = [v for v in (*values, *thing.__code__.co_consts) if not inspect.isfunction(v)]
        text += _describe([v for v in plain if not inspect.ismodule(v) and not inspect.iscode(v)])
    return text


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
