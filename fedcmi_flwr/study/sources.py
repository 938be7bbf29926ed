"""A user's file with the files beside it that it imports, as text that any process can run.

They run as modules of a private package, so two studies may each have a `utils.py`, and a host
needs none of the files.
"""

import ast
import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import sys
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.helpers.generators import seeded
from fedcmi_flwr.study.traits import Section


class Sources(Section):
    root: str
    folders: list[str]  # under the root, in which a bare `import utils` looks
    texts: dict[str, str]  # by path under the root

    def run(self, file: Path) -> types.ModuleType:
        """The module of one of the files. Each runs once in a process."""
        package = f"fedcmi_user_{text_digest(self.model_dump_json())}"
        finder = next(
            (own for own in sys.meta_path if getattr(own, "package", "") == package), None
        )
        if not isinstance(finder, _Finder):
            sys.meta_path.insert(0, finder := _Finder(package, self))
        return finder.run(file)


def root_of(file: Path) -> Path:
    """The folder from which the file's package, or else the file, is imported."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def imported_by(file: Path, *, within: Path, most: int = 500) -> dict[str, str]:
    """The text of a file and of those that it imports from `within`, by path under its root."""
    root, files, texts = root_of(file), [file], {}
    for own in files:
        text = texts[own.relative_to(root).as_posix()] = own.read_text(encoding="utf-8-sig")
        for folders, parts in _imports(ast.parse(text, own), own, [file.parent, root]):
            for folder in folders:
                for place in (folder.joinpath(*parts[:end]) for end in range(len(parts) + 1)):
                    found = [place / "__init__.py", Path(f"{place}.py")][: 1 + (place != folder)]
                    new = (f for f in found if f.is_relative_to(within) and f not in files)
                    files += [f for f in new if f.is_file()][: most - len(files)]
    return texts


def _imports(
    tree: ast.AST, file: Path, usual: list[Path]
) -> Iterator[tuple[list[Path], list[str]]]:
    """For each name that may be a module, where to look for it and its parts."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                parts = f"{module or ''}.{alias.name}".strip(".").split(".")
                if level:
                    yield list(file.parents[level - 1 : level]), parts
                elif parts[0] not in sys.stdlib_module_names:
                    yield usual, parts


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str, sources: Sources) -> None:
        self.package, self._sources = package, sources
        self._files = {self._name(Path(path)): path for path in sources.texts}
        self._folders = {self._name(f) for path in sources.texts for f in Path(path).parents}

    def run(self, file: Path) -> types.ModuleType:
        """Unlike an import, this leaves the `__init__.py` above the file until it is needed."""
        name = self._name(file.relative_to(self._sources.root))
        if name not in sys.modules and (spec := self.find_spec(name)):
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                self.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in self._files and name not in self._folders:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=name in self._folders)

    def exec_module(self, module: types.ModuleType) -> None:
        if path := self._files.get(module.__name__):
            text = self._sources.texts[path]
            file = module.__file__ = str(Path(self._sources.root, path))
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
        first = name.partition(".")[0]
        for folder in () if level or first in sys.stdlib_module_names else self._sources.folders:
            prefix = self._name(Path(folder))
            if f"{prefix}.{first}" in self._files or f"{prefix}.{first}" in self._folders:
                module = __import__(f"{prefix}.{name}", globals, locals, fromlist)
                return module if fromlist else sys.modules[f"{prefix}.{first}"]
        return __import__(name, globals, locals, fromlist, level)

    def _name(self, path: Path) -> str:
        parts = (part.removesuffix(".py") for part in path.parts if part != "__init__.py")
        return ".".join([self.package, *parts])
