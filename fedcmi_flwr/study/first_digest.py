"""The digest in the name of a module's or callable's code. Frozen: old ledgers resume by it."""

import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.study.callables import is_installed


def first_digest(thing: Any) -> str:
    return text_digest(_describe(thing))


def _describe(thing: Any, within: tuple[int, ...] = ()) -> str:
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
