"""Users' code: finding it, carrying it to other processes, and loading it there."""

import base64
import functools
import importlib
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.helpers.libraries import library_of_module
from fedcmi_flwr.study.callables import callable_digest, pack
from fedcmi_flwr.study.sources import (
    Sources,
    read_modules,
    read_with_imports,
    root_of,
    sources_digest,
)
from fedcmi_flwr.study.traits import Section

CALLABLES = "python"  # the entry of a job's code that holds all its Python callables


class Code(Section):
    """What a process needs to call a user's function, and a ledger to recognize it."""

    digest: str = ""
    sources: Sources | None = None  # of `file.py:name`
    installed: str | None = None  # of `module:name`, the digest of what each host must have
    packed: str | None = None  # callables, pickled by this program and never read from a file

    def __getstate__(self) -> dict[Any, Any]:
        """Leave out what is cached below, which holds only in this process."""
        fields = {name: getattr(self, name) for name in Code.model_fields}
        return super().__getstate__() | {"__dict__": fields}

    def unpack(self) -> dict[str, Callable[..., Any]]:
        """Return new copies of the packed callables."""
        return pickle.loads(base64.b64decode(self.packed or ""))

    @functools.cached_property
    def callables(self) -> dict[str, Callable[..., Any]]:
        """This process's one copy of the packed callables."""
        return self.unpack()

    @functools.cached_property
    def checked(self) -> set[str]:
        """The references that this process has found to be installed as they should be."""
        return set()


def read_code(keys: Mapping[str, str]) -> dict[str, Code]:
    """Find the code behind each `file.py:name` or `module:name`.

    Args:
        keys: By reference, the study key that gives it.
    """
    code, files, texts = {}, {}, {}
    for reference, key in keys.items():
        place = reference.rpartition(":")[0]
        with blaming(f"{key}: cannot read {place}"):
            if place.endswith(".py"):
                file = files[reference] = Path(place)
                texts[file] = read_with_imports(file)
            else:
                function = load(reference, {}, key)
                installed = _installed_digest(place, function)
                digest = text_digest(installed + _digest(function))
                code[reference] = Code(digest=digest, installed=installed)
    # Files under one root share their modules, so that a model's class is the same to all.
    sources = {root: _sources_under(root, texts) for root in set(map(root_of, texts))}
    for reference, file in files.items():
        digest = sources_digest(texts[file], main=file)
        code[reference] = Code(digest=digest, sources=sources[root_of(file)])
    return code


def pack_code(
    functions: Mapping[str, Callable[..., Any]], *, by_value: bool = False
) -> dict[str, Code]:
    """Return the code of Python callables, which a study refers to as `python:NAME`.

    Args:
        functions: By NAME.
        by_value: Whether hosts may be unable to import the user's modules.
    """
    if not functions:
        return {}
    with blaming(f"{', '.join(functions)}: it cannot be sent to other processes"):
        packed = base64.b64encode(pack(functions, by_value=by_value)).decode()
        code = {f"{CALLABLES}:{name}": Code(digest=_digest(f)) for name, f in functions.items()}
    return code | {CALLABLES: Code(packed=packed)}


def load(reference: str, code: Mapping[str, Code], key: str) -> Callable[..., Any]:
    """Return the function or class that a reference names. `key` is the study key that gives it."""
    place, _, name = reference.rpartition(":")
    entry = code.get(reference, Code())
    with blaming(f"{key}: cannot load {reference}"), seeded(0):
        if place == CALLABLES and CALLABLES in code:
            # Each run has a strategy of its own, so it gets its own copy of all that one holds.
            is_strategy = key == "strategy.name"
            return (code[place].unpack() if is_strategy else code[place].callables)[name]
        # A console script does not look in the shell's folder, nor a dynamic import in the file's.
        folder = str(Path(place).parent if entry.sources else Path.cwd())
        if folder not in sys.path:
            sys.path.append(folder)
        module = entry.sources.run(Path(place)) if entry.sources else importlib.import_module(place)
        function = getattr(module, name)
    if not callable(function):
        raise InputError(f"{key}: {reference} is not a function or a class")
    if entry.installed and reference not in entry.checked:
        if entry.installed != _installed_digest(place, function):
            raise InputError(
                f"{key}: {place} is of another version here than the study started with"
            )
        entry.checked.add(reference)
    return function


def where(function: Callable[..., Any]) -> str:
    """Return a function's name, with its file and line, for a message about it."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if code := getattr(inner, "__code__", None):
        return f"{name} ({Path(code.co_filename).name}, line {code.co_firstlineno})"
    return name


def _sources_under(root: Path, texts: Mapping[Path, Mapping[Path, str]]) -> Sources:
    """Gather what travels, given each named file's text and those of its imports."""
    files = [file for file in texts if root_of(file) == root]
    folders = [file.parent.relative_to(root).as_posix() for file in files]
    travelling = {
        path.relative_to(root).as_posix(): text
        for file in files
        for path, text in texts[file].items()
        if path.is_relative_to(root)
    }
    return Sources(root=str(root), folders=[*dict.fromkeys([*folders, "."])], texts=travelling)


def _digest(function: Callable[..., Any]) -> str:
    """Hash a callable as it is in memory, and the files that another process would import."""
    modules: set[str] = set()
    in_memory = callable_digest(function, modules)
    return text_digest(in_memory + sources_digest(read_modules(modules)))


def _installed_digest(module: str, function: Callable[..., Any]) -> str:
    modules = [module, getattr(function, "__module__", None) or module]
    libraries = [library_of_module(name) for name in modules]
    return text_digest(f"{libraries} {sources_digest(read_modules(modules))}")
