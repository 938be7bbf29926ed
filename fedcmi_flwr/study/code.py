"""Users' code: finding it, carrying it to other processes, and loading it there.

A study refers to code in three ways. The text of `file.py:name` travels with the job. So does a
pickle of a callable that was passed from Python. `module:name` must be installed on every host.
A ledger recognizes them by two hashes: `sources.py` has that of files, and `callables.py` that of
objects in memory.
"""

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
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.study.callables import callable_digest, pack
from fedcmi_flwr.study.importer import Sources
from fedcmi_flwr.study.sources import modules_digest, read_with_imports, root_of, sources_digest
from fedcmi_flwr.study.traits import Section

PYTHON = "{}.{}".format(*sys.version_info)
CALLABLES = "python"  # the entry of a job's code that holds all its Python callables


class Code(Section):
    """What a process needs to call a user's function, and a ledger to recognize it."""

    digest: str = ""
    sources: Sources | None = None  # of `file.py:name`
    installed: str | None = None  # of `module:name`, the digest of what each host must have
    packed: str | None = None  # callables, pickled by this program and never read from a file
    python: str = PYTHON  # that pickled them

    def __getstate__(self) -> dict[Any, Any]:
        """Leave out the unpacked callables, which hold only in this process."""
        fields = {name: getattr(self, name) for name in Code.model_fields}
        return super().__getstate__() | {"__dict__": fields}

    def unpack(self) -> dict[str, Callable[..., Any]]:
        """Return new copies of the packed callables."""
        if self.python != PYTHON:
            raise InputError(
                f"your functions were passed from Python {self.python}, and cannot run under this "
                f"host's {PYTHON}. Use one version everywhere, or name them as file.py:function."
            )
        return pickle.loads(base64.b64decode(self.packed or ""))

    @functools.cached_property
    def callables(self) -> dict[str, Callable[..., Any]]:
        """This process's one copy of the packed callables."""
        return self.unpack()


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
                installed = modules_digest(_modules_of(place, function))
                digest = callable_digest((installed, function), with_sources=True)
                code[reference] = Code(digest=digest, installed=installed)
    # Files under one root share their modules, so that a model's class is the same to all.
    sources = {root: Sources.under(root, texts) for root in set(map(root_of, texts))}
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
        code = {
            f"{CALLABLES}:{name}": Code(digest=callable_digest(function, with_sources=True))
            for name, function in functions.items()
        }
        packed = base64.b64encode(pack(functions, by_value=by_value)).decode()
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
    if entry.installed:
        _check_installed(_modules_of(place, function), entry.installed, key)
    return function


def where(function: Callable[..., Any]) -> str:
    """Return a function's name, with its file and line, for a message about it."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if code := getattr(inner, "__code__", None):
        return f"{name} ({Path(code.co_filename).name}, line {code.co_firstlineno})"
    return name


def _modules_of(module: str, function: Callable[..., Any]) -> tuple[str, str]:
    """Return the module that a reference names, and the one that defines its function."""
    return module, getattr(function, "__module__", None) or module


@functools.cache  # a process keeps the modules that it has imported, so one success holds
def _check_installed(modules: tuple[str, str], digest: str, key: str) -> None:
    if modules_digest(modules) != digest:
        raise InputError(f"{key}: {modules[0]} is of another version here than at the start")
