"""Users' source files: which ones a piece of code imports, their hash, and running them anywhere.

They run as modules of a private package, so two studies may each have a `utils.py`, and a host
needs none of the files.
"""

import ast
import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import json
import linecache
import sys
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import Field

from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.helpers.libraries import library_of_file
from fedcmi_flwr.study.traits import Section

LARGE_PACKAGE = 100  # files. Hashing them all is then much quicker than following their imports


def root_of(file: Path) -> Path:
    """Return the folder from which the file's package, or else the file, is imported."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def read_with_imports(file: Path) -> dict[Path, str]:
    """Read a file, and all the users' files that it imports, directly or not."""
    texts: dict[Path, str] = {}
    _read([file], [file.parent, root_of(file)], texts)
    return texts


def read_modules(names: Iterable[str]) -> dict[Path, str]:
    """Read the files of those modules that are users' code, and all that they import."""
    texts: dict[Path, str] = {}
    for name in sorted(names):
        _read_module(name.split("."), texts)
    return texts


def sources_digest(texts: Mapping[Path, str], main: Path | None = None) -> str:
    """Hash files by their texts and the names that they are imported by. `main` may be renamed."""
    named = [
        ("" if file == main else file.relative_to(root_of(file)).as_posix(), text)
        for file, text in texts.items()
    ]
    return text_digest(json.dumps(sorted(named)))


def _read(files: list[Path], folders: list[Path], texts: dict[Path, str]) -> None:
    """Add files and their imports to `texts`. An import looks in `folders`, then in sys.path."""
    while files:
        if (file := files.pop()) in texts:
            continue
        texts[file] = importlib.util.decode_source(file.read_bytes())
        for level, parts in _imports(ast.parse(texts[file], file)):
            if level:
                for package in file.parents[level - 1 : level]:
                    files += _files_of([package.name, *parts], package.parent)
            elif beside := [path for folder in folders for path in _files_of(parts, folder)]:
                files += beside
            else:
                _read_module(parts, texts)


def _read_module(parts: list[str], texts: dict[Path, str]) -> None:
    """Add the module that Python would import by this name, unless it is a library's."""
    if parts[0] in ("__main__", "fedcmi_flwr"):
        return
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):  # a module that was made in memory
        return
    for location in (spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
        if not location or library_of_file(location):
            continue
        path = Path(location)
        files = [file for file in _files_of(parts, path.parent) if file not in texts]
        package = list(path.rglob("*.py")) if path / "__init__.py" in files else []
        if len(package) > LARGE_PACKAGE:
            texts |= {file: file.read_text("utf-8", "backslashreplace") for file in package}
        else:
            _read(files, [path.parent], texts)


def _imports(tree: ast.AST) -> Iterator[tuple[int, list[str]]]:
    """Give each imported name that may be a user's module, as its leading dots and its parts."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = f"{module or ''}.{alias.name}".strip(".").split(".")
                if level or parts[0] not in sys.stdlib_module_names:
                    yield level, parts


def _files_of(parts: Sequence[str], folder: Path) -> list[Path]:
    """List the files in a folder that importing a dotted name runs."""
    places = [folder.joinpath(*parts[: end + 1]) for end in range(len(parts))]
    files = [file for place in places for file in (place / "__init__.py", Path(f"{place}.py"))]
    return [file for file in files if file.is_file()]


class Sources(Section):
    """The files that travel with a job. Each job runs them anew, as a new process would."""

    root: str
    folders: list[str]  # under the root, in which a bare `import utils` looks
    texts: dict[str, str]  # by path under the root
    package: str = Field(default_factory=lambda: f"fedcmi_user_{uuid4().hex}")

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
    def __init__(self, sources: Sources) -> None:
        self.package, self._root, self._texts = sources.package, sources.root, sources.texts
        self._search = [self._name(Path(folder)) for folder in sources.folders]
        self._files = {self._name(Path(path)): path for path in sources.texts}
        self._folders = {self._name(f) for path in sources.texts for f in Path(path).parents}

    def run(self, file: Path) -> types.ModuleType:
        """Unlike an import, this leaves the `__init__.py` above the file until it is needed."""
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
