"""Users' code: finding it, carrying it to other processes, and loading it there."""

import base64
import functools
import importlib
import inspect
import json
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.helpers.generators import seeded
from fedcmi_flwr.study.callables import callable_digest, is_installed
from fedcmi_flwr.study.first_digest import first_digest
from fedcmi_flwr.study.sources import Sources, imported_by, root_of
from fedcmi_flwr.study.traits import Section

LIBRARY_FILES = 50  # of an installed package, the nearest that count as its function's code


class Code(Section):
    """What a process needs to call a user's function, and a ledger to recognize it."""

    digest: str  # of its own code
    fine_digest: str | None = None  # of a callable: also of the values that it uses
    sources_digest: str | None = None  # also of the files that it imports
    sources: Sources | None = None  # of `file.py:name`
    packed: str | None = None  # a callable, packed by this program and never read from a file


def read_code(keys: Mapping[str, str]) -> dict[str, Code]:
    """The code behind each `file.py:name` or `module:name`, given the study key that names it."""
    code, files = {}, {}
    for reference, key in keys.items():
        place = reference.rpartition(":")[0]
        if place.endswith(".py"):
            with blaming(f"{key}: cannot read {place}"):
                files[reference] = (
                    Path(place),
                    imported_by(Path(place), within=root_of(Path(place))),
                )
        else:
            module = inspect.getmodule(load(reference, {}, key))
            sources = _module_digest(sys.modules[place], module)
            code[reference] = Code(digest=first_digest(module), sources_digest=sources)
    for reference, (file, texts) in files.items():
        # Files under one root share their modules, so that a model's class is the same to all.
        root = root_of(file)
        beside = [(other, own) for other, own in files.values() if root_of(other) == root]
        folders = [other.parent.relative_to(root).as_posix() for other, _ in beside]
        every = {path: text for _, own in beside for path, text in own.items()}
        code[reference] = Code(
            digest=text_digest(texts[file.relative_to(root).as_posix()]),
            sources_digest=_digest(texts),
            sources=Sources(root=str(root), folders=[*dict.fromkeys([*folders, "."])], texts=every),
        )
    return code


def pack_code(function: Callable[..., Any], *, by_value: bool = False) -> Code:
    """A Python callable. `by_value` is for hosts that cannot import the user's own module."""
    inner = function.func if isinstance(function, functools.partial) else function
    module, installed = inspect.getmodule(inner), is_installed(inner)
    copied = by_value and module is not None and not installed
    if copied:
        cloudpickle.register_pickle_by_value(module)
    try:
        packed = base64.b64encode(cloudpickle.dumps(function)).decode()
    finally:
        if copied:
            cloudpickle.unregister_pickle_by_value(module)
    return Code(
        digest=first_digest(function),
        fine_digest=callable_digest(function),
        sources_digest=_module_digest(module) if installed else None,
        packed=packed,
    )


def load(reference: str, code: Mapping[str, Code], key: str) -> Callable[..., Any]:
    """The function or class that a reference names. `key` names the study key in errors."""
    place, _, name = reference.rpartition(":")
    own = code.get(reference)
    with blaming(f"{key}: cannot load {reference}"), seeded(0):
        if own and own.packed:
            return cloudpickle.loads(base64.b64decode(own.packed))
        # A console script does not look in the shell's folder, nor a dynamic import in the file's.
        folder = str(Path(place).parent if own and own.sources else Path.cwd())
        if folder not in sys.path:
            sys.path.append(folder)
        module = (
            own.sources.run(Path(place)) if own and own.sources else importlib.import_module(place)
        )
        function = getattr(module, name)
    if not callable(function):
        raise InputError(f"{key}: {reference} is not a function or a class")
    if own and not own.sources and own.sources_digest != _loaded_digest(module, function):
        raise InputError(f"{key}: the code of {place} here is not what the study started with")
    return function


def where(function: Callable[..., Any]) -> str:
    """A function's name, with its file and line, for a message about it."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if code := getattr(inner, "__code__", None):
        return f"{name} ({Path(code.co_filename).name}, line {code.co_firstlineno})"
    return name


def _loaded_digest(module: types.ModuleType, function: Callable[..., Any]) -> str:
    return _module_digest(module, inspect.getmodule(function))


@functools.cache  # what a process has imported does not change with its files
def _module_digest(*modules: types.ModuleType | None) -> str:
    texts: dict[str, str] = {}
    for module in modules:
        if (file := Path(getattr(module, "__file__", None) or "")).suffix == ".py":
            root = root_of(file)
            if is_installed(module):
                package = root / file.relative_to(root).parts[0]
                texts |= imported_by(file, within=package, most=LIBRARY_FILES)
            else:
                texts |= imported_by(file, within=root)
    return _digest(texts)


def _digest(texts: Mapping[str, str]) -> str:
    return text_digest(json.dumps(sorted(texts.values())))  # a file may be renamed
