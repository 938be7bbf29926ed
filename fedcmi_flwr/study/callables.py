"""Python callables as pickles: to carry them to other processes, and to recognize them."""

import dis
import hashlib
import inspect
import io
import sys
import types
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import cloudpickle

from fedcmi_flwr.helpers.digests import tensor_digest, text_digest
from fedcmi_flwr.helpers.libraries import library_of_module
from fedcmi_flwr.study.sources import files_digest

# What Python and pydantic note in a class, which differs from process to process.
_BOOKKEEPING = {
    "__dict__",
    "__doc__",
    "__firstlineno__",
    "__module__",
    "__pydantic_core_schema__",
    "__pydantic_decorators__",
    "__pydantic_parent_namespace__",
    "__pydantic_serializer__",
    "__pydantic_setattr_handlers__",
    "__pydantic_validator__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}


def pack(functions: Mapping[str, Callable[..., Any]], *, by_value: bool) -> bytes:
    """Pickle functions together, so that they still share their classes and globals.

    Args:
        by_value: Whether to include the functions' modules, for hosts that cannot import them.
    """
    inner = (getattr(function, "func", function) for function in functions.values())  # partials
    modules = {inspect.getmodule(function) for function in inner} if by_value else set()
    with ExitStack() as undo, io.BytesIO() as file:
        for module in modules:
            if module and not library_of_module(module.__name__):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        _CopyingPickler(file).dump(dict(functions))
        return file.getvalue()


class _CopyingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes classes that load as copies. With cloudpickle alone, they overwrite the original."""

    def reducer_override(self, thing: Any) -> Any:
        reduced = super().reducer_override(thing)
        if isinstance(thing, type) and reduced is not NotImplemented and len(reduced) > 2:
            make, (*definition, _id_of_original, extra), *state = reduced
            return make, (*definition, None, extra), *state
        return reduced


def callable_digest(thing: Any, *, with_sources: bool = False) -> str:
    """Hash an object with all the users' code and values that it reaches.

    The hash is the same in every process, and wherever in a file or notebook the code stands.

    Args:
        with_sources: Whether to add the users' files that another process would import for it.
    """
    digest = hashlib.sha256()
    pickler = _HashingPickler(types.SimpleNamespace(write=digest.update))
    pickler.dump(thing)
    files = files_digest(sorted(pickler.modules)) if with_sources else ""
    return text_digest(f"{digest.hexdigest()} {sorted(pickler.libraries)} {files}")


class _HashingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a pickle that is never loaded, and holds no address, path or line number."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)
        self.libraries: set[str] = set()
        self.modules: set[str] = set()

    def persistent_id(self, thing: Any) -> Any:
        """Write sets in order, and equal constants alike whether or not they are one object."""
        if type(thing) is str:
            return [bytearray(thing, "utf-8", "surrogatepass")]
        if type(thing) is bytes:
            return bytearray(thing)
        if type(thing) is tuple:
            return [0, *thing]
        if type(thing) in (set, frozenset):
            return [1, *sorted(thing, key=repr)]
        return None

    def reducer_override(self, thing: Any) -> Any:
        """Write a library's code by its name, and a user's by its definition."""
        if isinstance(thing, types.ModuleType):
            values = {} if self._is_library(thing.__name__) else vars(thing)
            return _stand_in(thing.__name__, {k: values[k] for k in values if k[:2] != "__"})
        if isinstance(thing, type | types.FunctionType):
            is_library = self._is_library(thing.__module__)
            if is_library and super().reducer_override(thing) is NotImplemented:
                return NotImplemented  # by its name
            return _stand_in(thing.__name__, self._definition(thing))
        if isinstance(thing, types.CodeType):
            steps = dis.get_instructions(thing)
            self.modules |= {step.argval for step in steps if step.opname == "IMPORT_NAME"}
            thing = thing.replace(co_filename="", co_firstlineno=1, co_linetable=b"")
        return self._reduce_instance(thing)

    def _is_library(self, module: str | None) -> bool:
        """Note where a module comes from, and return whether that is a library."""
        if library := library_of_module(module):
            self.libraries.add(library)
        elif module:
            self.modules.add(module)
        return library is not None

    def _definition(self, thing: type | types.FunctionType) -> Any:
        if isinstance(thing, type):
            members = {k: v for k, v in vars(thing).items() if k not in _BOOKKEEPING}
            return type(thing), thing.__bases__, members
        attributes, slots = self._dynamic_function_reduce(thing)[2]
        used = ("__defaults__", "__kwdefaults__", "__closure__", "__globals__")
        return thing.__code__, attributes, [slots[name] for name in used]

    def _reduce_instance(self, thing: Any) -> Any:
        kind, torch = type(thing), sys.modules.get("torch")
        if torch and kind in (torch.Tensor, torch.nn.Parameter):
            return _stand_in(tensor_digest([thing]), (kind, thing.requires_grad, vars(thing)))
        try:
            reduce = self.dispatch_table.get(kind)
            reduced = reduce(thing) if reduce else thing.__reduce_ex__(4)
        except Exception:
            # Such as a lock or a connection. Only a module can hold one, and its text is hashed.
            return _stand_in("unpicklable", kind)
        if isinstance(reduced, str):  # a name, as for a function behind `functools.cache`
            module = getattr(thing, "__module__", None)
            wrapped = None if self._is_library(module) else getattr(thing, "__wrapped__", None)
            return _stand_in(f"{module}.{reduced}", wrapped)
        return reduced


def _stand_in(name: str, contents: Any) -> tuple[Any, ...]:
    """Return contents as a pickle's state, which alone may refer back to the object."""
    return str, (name,), contents
