"""The hash of source files: those that a piece of code imports, directly or not."""

import ast
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.helpers.libraries import library_of_file, library_of_module

LARGE_PACKAGE = 100  # files. Hashing them all is then much quicker than following their imports


def root_of(file: Path) -> Path:
    """Return the folder from which the file's package, or else the file, is imported."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def read_with_imports(file: Path) -> dict[Path, str]:
    """Read a file, and all the users' files that it imports, directly or not."""
    texts: dict[Path, str] = {}
    _read([file], [file.parent, root_of(file)], texts)
    return texts


def modules_digest(names: Sequence[str]) -> str:
    """Hash imported modules: a library's by its version, and a user's by its files."""
    return text_digest(f"{[library_of_module(name) for name in names]} {files_digest(names)}")


def files_digest(modules: Sequence[str]) -> str:
    """Hash the files of those modules that are users' code, and all that they import."""
    texts: dict[Path, str] = {}
    for name in modules:
        _read_module(name.split("."), texts)
    return sources_digest(texts)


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
    """Yield each imported name that may be a user's module, as its leading dots and its parts."""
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
