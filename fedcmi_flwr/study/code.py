"""A user's model or strategy factory: finding it, carrying it to other processes, calling it."""

import base64
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from fedcmi_flwr.errors import InputError, explain
from fedcmi_flwr.helpers.digests import callable_digest, is_installed, text_digest
from fedcmi_flwr.study.traits import Section


class Code(Section):
    """What a process needs to call a factory without the user's files."""

    digest: str  # changes when the factory's code does
    fine_digest: str | None = None  # of a callable: also when the values that it uses do
    sources_digest: str | None = None
    source: str | None = None  # of `file.py:build`
    packed: str | None = None  # a callable, packed by this program and never read from a file


def is_reference(name: str) -> bool:
    return ":" in name


def read_code(reference: str, key: str) -> Code:
    """The code behind `file.py:build` or `module:build`. `key` names the study key in errors."""
    place = reference.rpartition(":")[0]
    if not place.endswith(".py"):
        module = inspect.getmodule(factory(reference, None, key))
        return Code(digest=text_digest(_describe(module)))
    try:
        source = Path(place).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{key}: cannot read {place}: {error}") from None
    return Code(digest=text_digest(source), source=source)


def pack_code(function: Callable[..., Any]) -> Code:
    packed = base64.b64encode(cloudpickle.dumps(function)).decode()
    coarse = text_digest(_describe(function))
    return Code(digest=coarse, fine_digest=callable_digest(function), packed=packed)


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


@functools.cache
def _execute(file: str, source: str) -> types.ModuleType:
    module = types.ModuleType(f"fedcmi_user_{text_digest(source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    if str(Path(file).parent) not in sys.path:  # so that it can import its neighbours
        sys.path.append(str(Path(file).parent))
    exec(compile(source, file, "exec"), vars(module))
    return module


def _describe(thing: Any, within: tuple[int, ...] = ()) -> str:
    """A factory's code as text. Ledgers hold its digest, so what it gives must not change."""

    def inner(*parts: Any) -> str:
        text = repr([_describe(part, (*within, id(thing))) for part in parts])
        return text_digest(text) if len(text) > 2**20 else text  # each level doubles backslashes

    if isinstance(thing, str | int | float | Path | None):
        return repr(thing)
    if id(thing) in within:
        return "itself"
    if isinstance(thing, functools.partial):
        return inner(thing.func, thing.args, thing.keywords)
    if isinstance(thing, Mapping):
        return inner(*thing.items())
    if isinstance(thing, list | tuple):
        return inner(*thing)
    if inspect.iscode(thing):  # there may be no source, as for a function typed at a prompt
        return thing.co_code.hex() + inner(thing.co_consts, thing.co_names)
    if is_installed(thing):
        return getattr(thing, "__name__", type(thing).__name__)
    if inspect.ismodule(thing):
        return inspect.getsource(thing)
    if inspect.isfunction(thing):
        used = inspect.getclosurevars(thing)
        return inner(thing.__code__, thing.__defaults__, used.nonlocals, used.globals)
    if inspect.isclass(thing):
        return inner(thing.__bases__, [v for v in vars(thing).values() if inspect.isfunction(v)])
    return inner(type(thing), getattr(thing, "__dict__", None))
