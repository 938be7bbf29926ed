"""Running users' source files from their text.

They run as modules of a private package, so two studies may each have a `utils.py`, and a host
needs none of the files.
"""

import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
import types
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from pydantic import Field

from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.study.sources import root_of
from fedcmi_flwr.study.traits import Section


class Sources(Section):
    """The files that travel with a job. Each job runs them anew, as a new process would."""

    root: str
    folders: list[str]  # under the root, in which a bare `import utils` looks
    texts: dict[str, str]  # by path under the root
    package: str = Field(default_factory=lambda: f"fedcmi_user_{uuid4().hex}")

    @classmethod
    def under(cls, root: Path, texts: Mapping[Path, Mapping[Path, str]]) -> Self:
        """Gather the files under a root, given `read_with_imports` of each that a study names."""
        files = [file for file in texts if root_of(file) == root]
        folders = [file.parent.relative_to(root).as_posix() for file in files]
        travelling = {
            path.relative_to(root).as_posix(): text
            for file in files
            for path, text in texts[file].items()
            if path.is_relative_to(root)
        }
        return cls(root=str(root), folders=[*dict.fromkeys([*folders, "."])], texts=travelling)

    def run(self, file: Path) -> types.ModuleType:
        """Return the module of one of the files, which runs the first time."""
        for importer in sys.meta_path:
            if isinstance(importer, _Importer) and importer.package == self.package:
                return importer.run(file)
        importer = _Importer(self)
        sys.meta_path = [importer, *sys.meta_path]
        weakref.finalize(self, importer.uninstall)
        return importer.run(file)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Python's import hook for one job's private package."""

    def __init__(self, sources: Sources) -> None:
        self.package, self._root, self._texts = sources.package, sources.root, sources.texts
        self._search = [self._name(Path(folder)) for folder in sources.folders]
        self._files = {self._name(Path(path)): path for path in sources.texts}
        self._folders = {self._name(f) for path in sources.texts for f in Path(path).parents}

    def run(self, file: Path) -> types.ModuleType:
        """Import a file, but leave the `__init__.py` above it until that is needed."""
        name = self._name(file.relative_to(self._root))
        if name not in sys.modules and (spec := self.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                self.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]

    def uninstall(self) -> None:
        # A new list, since garbage may be collected while an import goes through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        for name in (*self._files, *self._folders):
            sys.modules.pop(name, None)

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files and name not in self._folders:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name in self._folders)

    def exec_module(self, module: types.ModuleType) -> None:
        if path := self._files.get(module.__name__):
            text = self._texts[path]
            file = module.__file__ = str(Path(self._root, path))
            linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            with seeded(0):  # it may make a model as it is imported
                exec(compile(text, file, "exec"), vars(module))

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> types.ModuleType:
        """Turn `import utils` into an import from the private package, if that has a `utils`."""
        top = name.partition(".")[0]
        if not level and top not in sys.stdlib_module_names:
            for prefix in self._search:
                if self.find_spec(f"{prefix}.{top}"):
                    module = __import__(f"{prefix}.{name}", globals, locals, fromlist)
                    return module if fromlist else sys.modules[f"{prefix}.{top}"]
        return __import__(name, globals, locals, fromlist, level)

    def _name(self, path: Path) -> str:
        parts = (part.removesuffix(".py") for part in path.parts if part != "__init__.py")
        return ".".join([self.package, *parts])
