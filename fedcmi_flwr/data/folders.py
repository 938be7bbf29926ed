"""Which files of a folder hold records, and whose they are."""

from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.questions import Question, ask, setting
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import TABLE_SUFFIXES, DataKeys, format_of

READABLE = (".npz", *TABLE_SUFFIXES)
# These hold no records. Excel's locks start with ~, and Spark's markers with _.
NO_DATA = (".md", ".rst", ".pdf", ".docx", ".html", ".toml", ".py", ".r", ".ipynb", ".crc")
NO_DATA_NAMES = ("readme", "license", "licence", "_success", "thumbs", "desktop")


def client_name(file: Path) -> str:
    """Return a file's name without its suffixes."""
    return Path(file.stem).stem if file.suffix.lower() == ".gz" else file.stem


def data_files(folder: Path, keys: DataKeys) -> dict[Path, str]:
    """Return each file with its client: the subfolder that holds it, or else the file's name."""
    paths = [path.relative_to(folder) for path in _files_under(folder)]
    for pattern in keys.skip_files:
        if not any(_is_named(path, pattern) for path in paths):
            raise InputError(f"data.skip_files: nothing in {folder} is called {pattern!r}.")
    paths = [
        path
        for path in paths
        if path.suffix.lower() not in NO_DATA and path.stem.lower() not in NO_DATA_NAMES
        if not any(_is_named(path, pattern) for pattern in keys.skip_files)
    ]
    has_tables = any(format_of(path) in TABLE_SUFFIXES for path in paths)
    readable = TABLE_SUFFIXES if has_tables else READABLE
    questions, first_of = [], dict[Path, Path]()
    for path in paths:
        skip = setting("skip_files", [path.as_posix()])
        if format_of(path) not in readable:
            questions.append(Question(f"{path} is none of {', '.join(readable)}.", (skip,)))
        elif (first := first_of.setdefault(path.parent / client_name(path), path)) != path:
            answers = skip, setting("skip_files", [first.as_posix()])
            questions.append(Question(f"{first} and {path} may hold the same records.", answers))
    if not first_of:
        raise InputError(f"data.source: {folder} holds no data files")
    ask(questions, keys)
    return {folder / p: p.parts[0] if len(p.parts) > 1 else client_name(p) for p in paths}


def folder_clients(
    by_file: NDArray[np.str_], by_column: NDArray[np.str_] | None, keys: DataKeys
) -> tuple[NDArray[np.str_], list[Question]]:
    """Return each record's client: its file's, unless data.client groups the records otherwise."""
    if by_column is None:
        return by_file, []
    pairs = set(zip(by_file.tolist(), by_column.tolist(), strict=True))
    if len(pairs) == len({file for file, _ in pairs}) == len({name for _, name in pairs}):
        return by_file, []
    if keys.client:
        return by_column, []
    if keys.ignores_client:
        return by_file, []
    doubt = "The column 'client' groups the records otherwise than the files do. Which are clients?"
    return by_column, [
        Question(doubt, (setting("client", "client"), setting("ignore", ["client"])))
    ]


def _files_under(folder: Path) -> list[Path]:
    """List the files that are not hidden. Unlike `rglob`, it follows a link to a folder."""
    files = []
    for path in sorted(folder.glob("[!.~]*")):
        if not path.is_dir():
            files.append(path)
        elif not folder.resolve().is_relative_to(path.resolve()) and path.name != "__pycache__":
            files += _files_under(path)
    return files


def _is_named(path: Path, pattern: str) -> bool:
    """Tell whether a pattern names the file, or a folder above it."""
    names = [path.name, *(place.as_posix() for place in (path, *path.parents[:-1]))]
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
