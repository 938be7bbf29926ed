"""The keys of `[data]`. `docs/data.md` explains them."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedcmi_flwr.study.traits import Count, Key, Pair, Section, only_with

DOWNLOADS = ("mnist", "fashion-mnist", "cifar10", "qmnist")
SOURCES_WITHOUT_CLIENTS = ("digits", "mnist", "fashion-mnist", "cifar10")
BUILT_IN_SOURCES = (*SOURCES_WITHOUT_CLIENTS, "qmnist", "gaussian")
# The sources of `run(data=...)`, and the formats whose keys they take.
FROM_PYTHON_TABLE, FROM_PYTHON_ARRAYS = "python:table", "python:arrays"
FROM_PYTHON = {FROM_PYTHON_TABLE: ".parquet", FROM_PYTHON_ARRAYS: ".npz"}
NAMED_SOURCES = (*BUILT_IN_SOURCES, *FROM_PYTHON)
JSON_LINES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", *JSON_LINES)
WORKBOOKS = (".xlsx", ".xls")
TYPED_SUFFIXES = (".parquet", ".sav", ".zsav", ".dta", ".sas7bdat", ".xpt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOKS, *TYPED_SUFFIXES)
# With these options a reader would open something other than the file, or give no whole table.
REFUSED_OPTIONS = ("storage_options", "filesystem", "catalog_file", "chunksize", "iterator")
CHARACTERS = "characters"

Task = Literal["classes", "regression", "multi-label", "next-token", "unlabelled"]
Marks = list[int | float | str]


def is_tokenizer_name(tokenizer: str) -> bool:
    """Whether it is "characters" or has the form of a Hugging Face name, and is not a path."""
    hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", tokenizer)
    return tokenizer == CHARACTERS or bool(hub_name and not Path(tokenizer).is_dir())


def format_of(file: Path) -> str:
    """A file's suffix, or that of the text which a .gz holds."""
    suffix, inner = file.suffix.lower(), Path(file.stem).suffix.lower() or ".csv"
    return inner if suffix == ".gz" and inner in TEXT_SUFFIXES else suffix


def _is_file(data: "DataKeys", *other_than: str) -> bool:
    suffix = FROM_PYTHON.get(data.source) or format_of(Path(data.source))
    return data.source not in BUILT_IN_SOURCES and suffix not in other_than


def _has_features(data: "DataKeys") -> bool:
    return _is_file(data, ".npz") and data.text is None


def _where(applies: Callable[["DataKeys"], bool], needs: str) -> Key:
    return Key(applies=lambda study: applies(study.data), needs=needs)


FILES = _where(_is_file, "a data.source that is a file or a folder")
TABLES = _where(lambda data: _is_file(data, ".npz"), "a data.source that is a table")
TABLE_FILES = _where(
    lambda data: _is_file(data, ".npz") and data.source not in FROM_PYTHON,
    "a data.source that is a table's file, or a folder of them",
)
FOLDER = _where(
    lambda data: _is_file(data, ".npz", *TABLE_SUFFIXES), "a data.source that is a folder"
)
FEATURES = _where(_has_features, f"{TABLES.needs}, and no data.text")
ENCODED = _where(
    lambda data: _is_file(data, ".npz", *TYPED_SUFFIXES, *WORKBOOKS),
    "a data.source that is a text file",
)
DELIMITED = _where(
    lambda data: _is_file(data, ".npz", *TYPED_SUFFIXES, *WORKBOOKS, *JSON_LINES),
    "a data.source that is a delimited table",
)
GRID = _where(
    lambda data: _is_file(data, ".npz", *TYPED_SUFFIXES, *JSON_LINES),
    "a data.source that is a delimited table or a workbook",
)
WORKBOOK = _where(
    lambda data: _is_file(data, ".npz", *TYPED_SUFFIXES, *TEXT_SUFFIXES),
    "a data.source that is a workbook",
)
ARRAYS = _where(
    lambda data: data.source in DOWNLOADS or (_is_file(data, *TABLE_SUFFIXES) and not data.text),
    "a data.source that is arrays or a download",
)
TEXT = _where(lambda data: _is_file(data, ".npz") and bool(data.text), "a table with data.text")
TOKENIZER = _where(
    lambda data: _is_file(data, ".npz") and bool(data.text) and data.tokenizer != CHARACTERS,
    "data.text, with a Hugging Face data.tokenizer",
)
IMAGES = _where(
    lambda data: _is_file(data, ".npz", *TABLE_SUFFIXES), "a data.source that is a folder of images"
)
IGNORE = _where(
    lambda data: _is_file(data, ".npz") or data.source == FROM_PYTHON_ARRAYS,
    "a data.source that is a table or a folder, or Hugging Face data",
)
ALPHABET = _where(
    lambda data: _is_file(data, ".npz") and bool(data.text) and data.tokenizer == CHARACTERS,
    f'data.text, with data.tokenizer = "{CHARACTERS}"',
)
# Even without labels, a table's label column is kept out of its features.
LABEL = _where(
    lambda data: _has_features(data) or (_is_file(data) and data.has_labels),
    f"{FILES.needs}, and a data.task with labels",
)
CLASSES = _where(
    lambda data: _is_file(data) and data.task in (None, "classes", "regression"),
    f"{FILES.needs}, and a label that is a class",
)
TASK = _where(
    lambda data: _is_file(data) or data.task == "unlabelled",
    f'{FILES.needs}. A built-in source takes only "unlabelled"',
)


def _in_the_hash(key: Key) -> Key:
    """For a key that says how to read a file: whatever it changes shows in the data's hash."""
    return replace(key, identity=False)


class DataKeys(Section):
    source: Annotated[str, Key("path", NAMED_SOURCES.__contains__, identity=False)] = "digits"
    root: Annotated[
        str | None, only_with("data.source", *DOWNLOADS, kind="path", identity=False)
    ] = None
    label: Annotated[str | list[str] | None, LABEL] = None
    client: Annotated[str | None, FILES] = None
    task: Annotated[Task | None, TASK] = None
    classes: Annotated[list[int] | list[str] | None, CLASSES] = None
    features: Annotated[list[str] | None, FEATURES] = None
    ignore: Annotated[list[str], IGNORE] = []
    categories: Annotated[dict[str, list[str] | list[int]], FEATURES] = {}
    quantities: Annotated[list[str], _in_the_hash(TABLES)] = []
    missing: Annotated[Literal["refuse", "drop", "mean"], _in_the_hash(TABLES)] = "refuse"
    missing_values: Annotated[dict[str, Marks] | Marks, _in_the_hash(TABLES)] = []
    standardize: Annotated[bool, TABLES] = True
    scaling: Annotated[dict[str, Pair], TABLES] = {}
    separator: Annotated[str | None, _in_the_hash(DELIMITED)] = None
    decimal: Annotated[Literal[".", ","] | None, _in_the_hash(TABLES)] = None
    header_row: Annotated[Count | None, _in_the_hash(GRID)] = None
    columns: Annotated[list[str], _in_the_hash(GRID)] = []
    skip_rows: Annotated[list[int] | None, _in_the_hash(TABLES)] = None
    sheet: Annotated[str | None, _in_the_hash(WORKBOOK)] = None
    encoding: Annotated[str, _in_the_hash(ENCODED)] = "utf-8-sig"
    read: Annotated[dict[str, Any], _in_the_hash(TABLE_FILES)] = {}
    skip_files: Annotated[list[str], _in_the_hash(FOLDER)] = []
    duplicates: Annotated[Literal["keep", "drop"] | None, _in_the_hash(FILES)] = None
    inputs: Annotated[Literal["pixels", "raw"] | None, _in_the_hash(ARRAYS)] = None
    image_size: Annotated[
        Annotated[list[Count], Field(min_length=2, max_length=2)] | None, _in_the_hash(IMAGES)
    ] = None
    batch: dict[str, str] = {}
    text: Annotated[Annotated[str, Field(min_length=1)] | None, TABLES] = None
    tokenizer: Annotated[
        str, replace(_in_the_hash(TEXT), kind="path", is_name=is_tokenizer_name)
    ] = CHARACTERS
    pad_token: Annotated[str | None, _in_the_hash(TOKENIZER)] = None
    alphabet: Annotated[Annotated[str, Field(min_length=1)] | None, ALPHABET] = None
    length: Annotated[Count, TEXT] = 80

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.task == "next-token" and self.text is None:
            raise ValueError('data.task = "next-token" needs data.text, a column of texts')
        if isinstance(self.label, list) and not (self.label and self.task == "multi-label"):
            raise ValueError('data.label is one name, or for data.task = "multi-label" several')
        if refused := self.read.keys() & REFUSED_OPTIONS:
            raise ValueError(
                f"data.read cannot have `{min(refused)}`: one local file is read whole"
            )
        return self

    @property
    def has_labels(self) -> bool:
        return self.task not in ("next-token", "unlabelled")

    @property
    def ignores_client(self) -> bool:
        """Whether data.ignore says that a column called `client` names no clients."""
        return "client" in (name.strip().casefold() for name in self.ignore)

    @property
    def decimal_mark(self) -> str | None:
        """The mark that data.decimal or data.read declares."""
        by_thousands = {",": ".", ".": ","}.get(self.read.get("thousands", ""))
        return self.read.get("decimal") or self.decimal or by_thousands

    def unused_by(self, file: Path) -> list[str]:
        """Return the keys given that this file's format has no use for, which a folder hides."""
        folder, single = (
            SimpleNamespace(data=self.model_copy(update={"source": source}))
            for source in ("", str(file))
        )
        return [
            f"data.{name}"
            for name, field in DataKeys.model_fields.items()
            for key in field.metadata
            if isinstance(key, Key) and getattr(self, name) != field.default
            if key.applies(folder) and not key.applies(single)
            if name != "skip_files" and not (name == "ignore" and self.ignores_client)
        ]
