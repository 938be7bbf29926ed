"""Where records come from: built-in data sets, files, and folders of files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcmi_flwr.data import builtin
from fedcmi_flwr.data.arrays import read_arrays
from fedcmi_flwr.data.dataset import Dataset, Schema
from fedcmi_flwr.data.duplicates import duplicate_questions, without_duplicates
from fedcmi_flwr.data.folders import READABLE, data_files, folder_clients
from fedcmi_flwr.data.images import holds_images, read_images
from fedcmi_flwr.data.labels import label_questions
from fedcmi_flwr.data.names import client_names
from fedcmi_flwr.data.questions import Question, ask, setting
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.study.data_keys import (
    BUILT_IN_SOURCES,
    CHARACTERS,
    TABLE_SUFFIXES,
    DataKeys,
    format_of,
)


def load_dataset(keys: DataKeys) -> Dataset:
    """Return the records that `data.source` names. Tables come back unscaled."""
    if keys.source in BUILT_IN_SOURCES:
        return builtin.load(keys)
    return settled(_read(Path(keys.source), keys), keys)


def load_node(path: Path, keys: DataKeys, *, has_others: bool = False) -> Dataset:
    """Return a real node's records, which are one client's unless the file `has_others` too."""
    dataset = _read(path, keys)
    has_several = dataset.client is not None and (dataset.client != dataset.client[0]).any()
    is_settled = keys.ignores_client or (path.is_dir() and not holds_images(path, keys))
    if has_several and not has_others and (keys.client or not is_settled):
        doubt = (
            "A real node is one client, but its data names several. Give each a node of its own, "
            "or take them for one, with data.client unset:"
        )
        question = Question(doubt, (setting("ignore", [keys.client or "client"]),))
        dataset = replace(dataset, questions=(*dataset.questions, question))
    return settled(dataset, keys)


def settled(dataset: Dataset, keys: DataKeys) -> Dataset:
    """Finish reading any source: ask what is in doubt, and drop duplicates if the study says so."""
    questions = [*dataset.questions, *duplicate_questions(dataset, keys)]
    if dataset.columns is None:  # a table's reader has asked already
        are_images = dataset.pixels or dataset.image_shape is not None
        questions += label_questions(
            dataset.y, dataset.classes, dataset.label, keys, are_images=are_images
        )
    ask(questions, keys)
    return without_duplicates(dataset) if keys.duplicates == "drop" else dataset


def lacks_alphabet(path: Path, keys: DataKeys) -> bool:
    """Tell whether this source by itself would number its characters in a way of its own."""
    by_characters = keys.text is not None and keys.tokenizer == CHARACTERS
    return by_characters and keys.alphabet is None and format_of(path) != ".npz"


def _read(path: Path, keys: DataKeys) -> Dataset:
    if path.is_dir():
        return read_images(path, keys) if holds_images(path, keys) else _read_folder(path, keys)
    if not path.is_file():
        names = ", ".join(BUILT_IN_SOURCES)
        raise InputError(f"data.source: {path} does not exist. Built-in sources are {names}.")
    if format_of(path) == ".npz":
        return read_arrays(path, keys)
    if format_of(path) not in TABLE_SUFFIXES:
        raise InputError(f"data.source: {path} is none of {', '.join(READABLE)}, nor text as .gz")
    from fedcmi_flwr.data.tables.reader import read_table  # pandas is slow to import

    return read_table(path, keys)


def _read_folder(folder: Path, keys: DataKeys) -> Dataset:
    files = data_files(folder, keys)
    one_of_each_format = {format_of(file): file for file in files}.values()
    if idle := set.intersection(*(set(keys.unused_by(file)) for file in one_of_each_format)):
        raise InputError(f"{min(idle)} has no effect on the files in {folder}. Remove it.")
    if format_of(next(iter(files))) == ".npz":
        return _read_array_files(files, keys)
    from fedcmi_flwr.data.tables.reader import read_tables

    return read_tables(folder, files, keys)


def _read_array_files(files: Mapping[Path, str], keys: DataKeys) -> Dataset:
    parts: list[Dataset] = []
    size = 0
    for file in files:
        parts.append(read_arrays(file, keys))
        size += parts[-1].x.nbytes
        check_memory(size, f"data.source, up to {file.name},", "Use fewer files.")
    segments = max(part.segments or 0 for part in parts) or None
    schemas = [Schema.of(replace(part, segments=segments)) for part in parts]
    for file, schema in zip(files, schemas, strict=True):
        if difference := schemas[0].difference(schema):
            raise InputError(f"{file} does not match {next(iter(files)).name}: {difference}")
    by_file = [np.full(len(part.y), name) for part, name in zip(parts, files.values(), strict=True)]
    by_array = [
        names if part.client is None else part.client
        for names, part in zip(by_file, parts, strict=True)
    ]
    client, questions = folder_clients(np.concatenate(by_file), np.concatenate(by_array), keys)
    questions += {q.doubt: q for part in parts for q in part.questions}.values()
    return replace(
        parts[0],
        x=np.concatenate([part.x for part in parts]),
        y=np.concatenate([part.y for part in parts]),
        more={name: np.concatenate([part.more[name] for part in parts]) for name in parts[0].more},
        client=client_names(client, authors=True),
        segments=segments,
        warnings=tuple(dict.fromkeys(remark for part in parts for remark in part.warnings)),
        questions=tuple(questions),
    )
