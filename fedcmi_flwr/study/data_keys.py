"""The keys of `[data]`."""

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
ON_NODES = "the nodes' own files"
NAMED_SOURCES = (*BUILT_IN_SOURCES, *FROM_PYTHON, ON_NODES)
JSON_LINES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", *JSON_LINES)
WORKBOOKS = (".xlsx", ".xls")
TYPED_SUFFIXES = (".parquet", ".sav", ".zsav", ".dta", ".sas7bdat", ".xpt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOKS, *TYPED_SUFFIXES)
# With these options a reader would open something other than the file, or give no whole table.
REFUSED_OPTIONS = ("storage_options", "filesystem", "catalog_file", "chunksize", "iterator")
CHARACTERS = "characters"

Task = Literal["classes", "regression", "multi-label", "next-token", "unlabelled"]
Missing = Literal["indicator", "mean", "drop", "refuse"]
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
    """A data file, a folder, or a built-in source: "digits" (scikit-learn's, with no download),
    "mnist", "fashion-mnist", "cifar10", "qmnist" (each writer is a client) or "gaussian" (generated
    clients, for Theorem 6.1)."""
    root: Annotated[
        str | None, only_with("data.source", *DOWNLOADS, kind="path", identity=False)
    ] = None
    """Where downloads go. By default, `data/` in `$FEDCMI_CACHE` or `~/.cache/fedcmi`."""
    label: Annotated[str | list[str] | None, LABEL] = None
    """The label's column or array, or for multi-label data a list of columns. By default it is `y`,
    or in a table `label`."""
    client: Annotated[str | None, FILES] = None
    """The column or array that names each record's client. By default it is `client`."""
    task: Annotated[Task | None, TASK] = None
    """What the label is. By default, a label with fractions or several columns is a regression, and
    any other holds classes."""
    classes: Annotated[list[int] | list[str] | None, CLASSES] = None
    """The classes, in order. By default, the label's values, sorted."""
    features: Annotated[list[str] | None, FEATURES] = None
    """The columns to use, in this order. By default, all but the label and the client."""
    ignore: Annotated[list[str], IGNORE] = []
    """Columns to leave out."""
    categories: Annotated[dict[str, list[str] | list[int]], FEATURES] = {}
    """The values of categorical columns, such as `{ zone = [1, 2, 3] }`. Each value becomes one
    feature."""
    quantities: Annotated[list[str], _in_the_hash(TABLES)] = []
    """Columns to read as numbers, although they look like categories, ids or codes."""
    missing: Annotated[Missing, _in_the_hash(TABLES)] = "indicator"
    """What to do about a missing feature: fill in the column's mean and mark that by an indicator,
    only fill in the mean, leave out the record, or stop and ask. A record without its label or
    client is left out."""
    missing_values: Annotated[dict[str, Marks] | Marks, _in_the_hash(TABLES)] = []
    """More marks for a missing value, by column, as in `{ chol = [0] }`, or as one list for all
    features and the label."""
    groups: Annotated[list[str], TABLES] = []
    """Columns for each of whose values the results are also given. A column of many numbers is cut
    into bands by its first digit, so that ages go by decade."""
    standardize: Annotated[bool, TABLES] = True
    """Whether to standardize a table's numeric features and its regression label."""
    scaling: Annotated[dict[str, Pair], TABLES] = {}
    """Each column's `[mean, sd]`, so that no scaling is fitted."""
    separator: Annotated[str | None, _in_the_hash(DELIMITED)] = None
    """The character between cells. By default it is detected."""
    decimal: Annotated[Literal[".", ","] | None, _in_the_hash(TABLES)] = None
    """The decimal mark. By default it is a point, unless the numbers show a comma."""
    header_row: Annotated[Count | None, _in_the_hash(GRID)] = None
    """The row that holds the column names, counted from 1."""
    columns: Annotated[list[str], _in_the_hash(GRID)] = []
    """Column names for a file without a header. With `data.header_row`, they replace the file's
    names."""
    skip_rows: Annotated[list[int] | None, _in_the_hash(TABLES)] = None
    """Rows that are not records, counted from 1. The last row is -1."""
    sheet: Annotated[str | None, _in_the_hash(WORKBOOK)] = None
    """The workbook's sheet that holds the records."""
    encoding: Annotated[str, _in_the_hash(ENCODED)] = "utf-8-sig"
    """The encoding of a text file, such as "cp1252". The default is UTF-8."""
    read: Annotated[dict[str, Any], _in_the_hash(TABLE_FILES)] = {}
    """Options for pandas' reader of this format, such as `{ quoting = 3 }`."""
    skip_files: Annotated[list[str], _in_the_hash(FOLDER)] = []
    """Names or patterns of files in a folder that hold no records."""
    duplicates: Annotated[Literal["keep", "drop"] | None, _in_the_hash(FILES)] = None
    """Whether to keep records that repeat another, or to drop all but the first."""
    inputs: Annotated[Literal["pixels", "raw"] | None, _in_the_hash(ARRAYS)] = None
    """How an array `x` is read: "pixels" divides uint8 by 255 and puts channels first, and "raw"
    keeps its shape and values."""
    image_size: Annotated[
        Annotated[list[Count], Field(min_length=2, max_length=2)] | None, _in_the_hash(IMAGES)
    ] = None
    """The `[height, width]` that every picture is stretched to."""
    batch: dict[str, str] = {}
    """Gives your functions a dict in place of `(x, y)`. Each key is yours, and each value is "x",
    "y" or the name of an array."""
    transform: Annotated[str | None, Key("code")] = None
    """Your function that augments the inputs of each training batch, as `file.py:function`. It is
    never applied in scoring."""
    text: Annotated[Annotated[str, Field(min_length=1)] | None, TABLES] = None
    """A column of texts, which is then the only input."""
    tokenizer: Annotated[
        str, replace(_in_the_hash(TEXT), kind="path", is_name=is_tokenizer_name)
    ] = CHARACTERS
    """How texts become tokens: by "characters", by a Hugging Face tokenizer of this name, or by the
    `tokenizer.json` in this folder."""
    pad_token: Annotated[str | None, _in_the_hash(TOKENIZER)] = None
    """The token to pad with, if the tokenizer declares none."""
    alphabet: Annotated[Annotated[str, Field(min_length=1)] | None, ALPHABET] = None
    """The characters in order, as one string. By default, those of all the texts, sorted. Real
    nodes need it."""
    length: Annotated[Count, TEXT] = 80
    """The number of tokens in a record."""

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.task == "next-token" and self.text is None:
            raise ValueError('data.task = "next-token" needs data.text, a column of texts')
        if isinstance(self.label, list) and not (self.label and self.task == "multi-label"):
            raise ValueError(
                'data.label is one name, or for data.task = "multi-label" several. A time to an '
                "event with its censoring flag cannot be measured."
            )
        if self.transform is not None and ":" not in self.transform:
            raise ValueError("data.transform is a function of yours, as file.py:function")
        if self.read.get("decimal", ".") not in (".", ","):
            raise ValueError('data.read takes decimal = "." or ","')
        if self.read.get("thousands", ",") not in (".", ",", " ", "'"):
            raise ValueError("data.read takes a point, comma, space or apostrophe for thousands")
        if refused := self.read.keys() & REFUSED_OPTIONS:
            raise ValueError(
                f"data.read cannot have `{min(refused)}`: one local file is read whole"
            )
        return self

    @property
    def has_labels(self) -> bool:
        return self.task not in ("next-token", "unlabelled")

    @property
    def fills(self) -> bool:
        """Whether a missing number is filled in."""
        return self.missing in ("indicator", "mean")

    @property
    def is_on_nodes(self) -> bool:
        """Whether a file is one real node's part of the data, which may lack a class or column."""
        return self.source == ON_NODES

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
