"""Imports an app from a copy of its folder, and finds the function that loads its data."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fedcmi_flwr.apps.host import Libraries, Stop
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.apps.randomness import seed_process

Load = Callable[[], Any]  # a call of the app's data function, with its arguments
COPY = "app"  # the name of its copy in a task's folder
_DATA_FUNCTION = re.compile(r"(load|get|prepare)_.*(data|loader|partition)")


class LoadedApp:
    """An app in this process, which must be a task's: its working folder becomes the copy."""

    def __init__(self, app: App, seed: int) -> None:
        self.app, self.copy = app, Path.cwd() / COPY
        self._environment = dict(os.environ)
        app.copy_to(self.copy)
        os.chdir(self.copy)
        sys.path.insert(0, str(self.copy))
        seed_process(seed)
        self.client_app, self.server_app = _resolve(app.client), _resolve(app.server)

        self.data_function = self._find_data_function()
        self.data_name = getattr(self.data_function, "__name__", "load_data")
        # While this is set, it answers the app's calls of its data function.
        self.on_load: Callable[[Load], Any] | None = None
        if self.data_function:
            self._intercept(self.data_function)

    def libraries(self) -> Libraries:
        """Return all that has been imported so far from outside the app."""
        modules = tuple(
            name
            for name, module in list(sys.modules.items())
            if _file(module) and not self._has(module)
        )
        changed = {
            name: value
            for name, value in os.environ.items()
            if self._environment.get(name) != value and str(self.copy.parent) not in value
        }
        return Libraries(modules, changed)

    def _has(self, module: ModuleType) -> bool:
        return _file(module).startswith(f"{self.copy}{os.sep}")

    def _modules(self) -> list[ModuleType]:
        return [module for module in list(sys.modules.values()) if self._has(module)]

    def _find_data_function(self) -> Any:
        """Return the named function, else `load_data`, else the ClientApp's only one like it."""
        if self.app.data:
            file, _, name = self.app.data.rpartition(":")
            try:
                return _resolve(f"{file.removesuffix('.py').replace('/', '.')}:{name}")
            except (ImportError, AttributeError, ValueError, TypeError) as error:
                raise Stop(f"app.data: expected package/file.py:function. {error}") from error
        client = sys.modules[self.app.client.partition(":")[0]]
        for module in (client, *self._modules()):
            if callable(function := vars(module).get("load_data")):
                return function
        modules = {module.__name__ for module in self._modules()}
        similar = [
            function
            for name, function in vars(client).items()
            if _DATA_FUNCTION.match(name) and getattr(function, "__module__", None) in modules
        ]
        return similar[0] if len(similar) == 1 else None

    def _intercept(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            load, on_load = functools.partial(function, *args, **kwargs), self.on_load
            return on_load(load) if on_load else load()

        for module in self._modules():
            for name, value in list(vars(module).items()):
                if value is function:
                    setattr(module, name, intercepted)


def list_libraries(app: App) -> Libraries:
    """Import an app, to learn what its host should import."""
    return LoadedApp(app, seed=0).libraries()


def _resolve(reference: str) -> Any:
    module, _, attributes = reference.partition(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))


def _file(module: ModuleType) -> str:
    """Return a module's file, without waking a module that loads itself lazily."""
    if not issubclass(type(module), ModuleType):
        return ""
    return object.__getattribute__(module, "__dict__").get("__file__") or ""
