"""Where records come from: built-in data sets, files, and folders of files."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data import builtin
from fedcmi_flwr.data.arrays import read_arrays
from fedcmi_flwr.data.dataset import Dataset, MissingCounts, Schema
from fedcmi_flwr.data.duplicates import first_copies
from fedcmi_flwr.data.images import holds_images, read_images
from fedcmi_flwr.data.misreadings import misreadings
from fedcmi_flwr.data.names import twin_clients
from fedcmi_flwr.data.questions import ask
from fedcmi_flwr.data.tokens import alphabet_of
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import gib
from fedcmi_flwr.helpers.machine import usable_memory
from fedcmi_flwr.study.data_keys import (
    BUILT_IN_SOURCES,
    CHARACTERS,
    TABLE_SUFFIXES,
    DataKeys,
    format_of,
)

if TYPE_CHECKING:
    from fedcmi_flwr.data.tables.findings import Reading

READABLE = (".npz", *TABLE_SUFFIXES)
# Beside these in a folder, the other formats are more often originals or codebooks than clients.
PREFERRED = (".npz", ".csv", ".tsv", ".txt", ".parquet")
UNREADABLE = (".gz", ".npy", ".xls", ".zip")


def load_dataset(data: DataKeys) -> Dataset:
    """The records that `data.source` names. Tables come back unscaled."""
    if data.source in BUILT_IN_SOURCES:
        return builtin.load(data)
    path = Path(data.source)
    if path.is_dir() and not holds_images(path, data):
        return settled(_read_folder(path, data), data)
    return settled(read_file(path, data), data)


def settled(dataset: Dataset, data: DataKeys) -> Dataset:
    """Finish reading any source: ask what is in doubt, and drop duplicates if the study says so."""
    ask(dataset.questions, data)
    dataset = _without_duplicates(dataset, data)
    return replace(dataset, warnings=(*dataset.warnings, *misreadings(dataset, data)))


def load_node(file: Path, data: DataKeys) -> tuple[Dataset, tuple[str, ...]]:
    """A real node's records, and further warnings, which unlike the dataset's quote no value."""
    dataset = _without_duplicates(read_file(file, data), data)
    ask(dataset.questions, data)
    warnings = [*_idle_keys(file, data), *misreadings(dataset, data)]
    several = dataset.client is not None and (dataset.client != dataset.client[0]).any()
    if several and (data.client or not _ignores_client(data)):
        column = data.client or "client"
        warnings.append(
            f"A real node is one client, but its column {column!r} names several. Give each a node "
            f'of its own, or leave data.client unset and add "{column}" to data.ignore.'
        )
    return dataset, tuple(warnings)


def read_file(path: Path, data: DataKeys) -> Dataset:
    if path.is_dir() and holds_images(path, data):
        return read_images(path, data)
    if not path.is_file():
        names = ", ".join(BUILT_IN_SOURCES)
        raise InputError(f"data.source: {path} does not exist. Built-in sources are {names}.")
    if path.suffix.lower() == ".npz":
        return read_arrays(path, data)
    if _is_table(path):
        from fedcmi_flwr.data.tables.reader import read_table

        return read_table(path, data)
    raise InputError(f"data.source: {path} is none of {', '.join(READABLE)}, nor text as .gz")


def data_files(folder: Path) -> list[Path]:
    files = _files(folder, PREFERRED, plain=True) or _files(folder, READABLE)
    if not files:
        raise InputError(f"data.source: {folder} holds no data files")
    if len(set(map(client_name, files))) < len(files):
        raise InputError(f"data.source: two files in {folder} have one name, and so one client")
    return files


def client_name(file: Path) -> str:
    return Path(file.stem).stem if file.suffix.lower() == ".gz" else file.stem


def lacks_alphabet(file: Path, data: DataKeys) -> bool:
    """Whether this file by itself would number its characters in a way of its own."""
    by_characters = data.text is not None and data.tokenizer == CHARACTERS
    return by_characters and data.alphabet is None and _is_table(file)


def _is_table(file: Path) -> bool:
    return format_of(file) in TABLE_SUFFIXES


def _files(folder: Path, suffixes: tuple[str, ...], *, plain: bool = False) -> list[Path]:
    files = sorted(folder.glob("[!.~]*" if not plain else "[!.]*"))  # Excel's locks start with ~
    return [
        file for file in files if (file.suffix.lower() if plain else format_of(file)) in suffixes
    ]


def _read_folder(folder: Path, data: DataKeys) -> Dataset:
    files = data_files(folder)
    if tables := [file for file in files if lacks_alphabet(file, data)]:
        from fedcmi_flwr.data.tables.reader import read_texts

        alphabet = alphabet_of(text for file in tables for text in read_texts(file, data))
        data = data.model_copy(update={"alphabet": alphabet})
    parts, readings, size, memory = [], [], 0, usable_memory()
    for file in files:
        part, own = _read_part(file, data)
        parts.append(part)
        readings.append(own)
        if 2 * (size := size + parts[-1].x.nbytes) > memory:  # joining them makes a copy
            raise InputError(
                f"data.source: up to {file.name}, the records of {folder} take {gib(size)}, and "
                f"the limit is half of this machine's {gib(memory)}. Use fewer files."
            )
    for file, part in zip(files, parts, strict=True):
        if difference := Schema.of(parts[0]).difference(Schema.of(part)):
            raise InputError(f"{file} does not match {files[0].name}: {difference}")
    client, missing, warnings = _folder_clients(files, parts, data)
    warnings += [warning for part in parts for warning in part.warnings]
    y = np.concatenate([part.y for part in parts])
    warnings += _joint_warnings(readings, y, client, data)
    warnings += [warning for file in files for warning in _idle_keys(file, data)]
    if unread := [
        file.name for file in _files(folder, (*READABLE, *UNREADABLE)) if file not in files
    ]:
        warnings.append(
            f"data.source has files in other formats, such as {unread[0]}, which are left out. "
            "Save them in the format of the rest, or move them."
        )
    return replace(
        parts[0],
        x=np.concatenate([part.x for part in parts]),
        y=y,
        client=client,
        missing=missing,
        questions=tuple({q.doubt: q for part in parts for q in part.questions}.values()),
        more={name: np.concatenate([p.more[name] for p in parts]) for name in parts[0].more},
        unscaled={c: np.concatenate([p.unscaled[c] for p in parts]) for c in parts[0].unscaled},
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _read_part(file: Path, data: DataKeys) -> tuple[Dataset, dict[str, "Reading"]]:
    if not (_is_table(file) and file.is_file()):
        return read_file(file, data), {}
    from fedcmi_flwr.data.tables.reader import read_part

    return read_part(file, data)


def _joint_warnings(
    readings: list[dict[str, "Reading"]], y: NDArray[Any], client: NDArray[np.str_], data: DataKeys
) -> list[str]:
    """What no file shows by itself, such as a column that is constant in each."""
    names, codes = np.unique(client, return_inverse=True)
    twins = twin_clients(names.tolist(), authors=bool(data.text) or not readings[0])
    if not readings[0]:
        return twins
    from fedcmi_flwr.data.tables.columns import Text
    from fedcmi_flwr.data.tables.findings import joint_findings

    return [*twins, *joint_findings(readings, y, Text(names.tolist(), codes))]


def _folder_clients(
    files: list[Path], parts: list[Dataset], data: DataKeys
) -> tuple[NDArray[np.str_], MissingCounts, list[str]]:
    """Each file is a client, as on real nodes, unless data.client groups the records otherwise."""
    by_file = [
        np.full(len(part.y), client_name(file)) for file, part in zip(files, parts, strict=True)
    ]
    by_column = [
        own if part.client is None else part.client
        for own, part in zip(by_file, parts, strict=True)
    ]
    one_each = all((names == names[0]).all() for names in by_column)
    agree = one_each and len({names[0] for names in by_column}) == len(files)
    if data.client and not agree:
        totals: Counter[tuple[str, str]] = Counter()
        for column, name, count in (entry for part in parts for entry in part.missing):
            totals[column, name] += count
        return np.concatenate(by_column), tuple((*key, n) for key, n in totals.items()), []
    counts = (part.missing_at(client_name(file)) for file, part in zip(files, parts, strict=True))
    missing = tuple(entry for own in counts for entry in own)
    if agree or _ignores_client(data):
        return np.concatenate(by_file), missing, []
    return (
        np.concatenate(by_file),
        missing,
        [
            "Each file counts as one client, though the column 'client' groups the records "
            'otherwise. Set data.client = "client" to follow it, or add "client" to '
            "data.ignore."
        ],
    )


def _ignores_client(data: DataKeys) -> bool:
    return "client" in (name.strip().casefold() for name in data.ignore)


def _idle_keys(file: Path, data: DataKeys) -> list[str]:
    settles_clients = _ignores_client(data) and len(data.ignore) == 1
    return [
        f"{key} has no effect on {file.suffix} files."
        for key in data.unused_by(file)
        if not (key == "data.ignore" and settles_clients)
    ]


def _without_duplicates(dataset: Dataset, data: DataKeys) -> Dataset:
    return dataset.take(first_copies(dataset)) if data.duplicates == "drop" else dataset
