"""Reading a delimited or Parquet file into named columns, without deciding what they mean."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

DELIMITED = (".csv", ".tsv", ".txt")
MAX_BYTES = 256 * 2**20
MAX_CELLS = 60_000_000
SEPARATORS = ",;\t|"
SAMPLE_ROWS = 50  # enough to outvote a title when choosing the separator
BATCH_CELLS = 2**18  # a Python string costs ten times an Arrow one, so few are alive at once

Row = tuple[int, list[str]]


@dataclass(frozen=True, eq=False)
class TableFile:
    file: str
    columns: dict[str, pa.ChunkedArray]  # in the file's order
    rows: NDArray[np.int64]  # each record's row from 1, as a spreadsheet numbers it
    header_row: int | None = None  # None for Parquet
    warnings: tuple[str, ...] = ()

    @cached_property
    def spelling(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.columns}


def read_columns(path: Path, data: DataKeys) -> TableFile:
    suffix = path.suffix.lower()
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{path.name} has {size:,} bytes, past the limit of {MAX_BYTES // 2**20} MiB for "
                "a table. Use fewer rows or columns, or save arrays as .npz."
            )
        table = _read_delimited(path, data) if suffix in DELIMITED else _read_parquet(path)
    except OSError as error:
        raise InputError(f"Cannot read data.source {path}: {error.strerror or error}") from error
    if len(table.rows) == 0:
        raise InputError(f"{path.name} has column names but no records.")
    return table


def check_cells(cells: int, what: str) -> None:
    if cells > MAX_CELLS:
        raise InputError(
            f"{what} has {cells:,} cells, past the limit of {MAX_CELLS:,} for a table. "
            "Use fewer rows or columns, or save arrays as .npz."
        )


def _read_parquet(path: Path) -> TableFile:
    try:
        with pq.ParquetFile(path) as file:
            check_cells(file.metadata.num_rows * file.metadata.num_columns, path.name)
            # As dictionaries, repeated text stays as small in memory as it is on disk.
            table = pq.read_table(path, read_dictionary=_unique(file.schema_arrow.names, path.name))
    except pa.ArrowException as error:
        raise InputError(f"{path.name} is not a Parquet file that can be read: {error}") from error
    columns = {
        name.strip(): column
        for name, column in zip(table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level_")  # the unnamed index of a DataFrame
    }
    return TableFile(path.name, columns, np.arange(1, table.num_rows + 1))


def _read_delimited(path: Path, data: DataKeys) -> TableFile:
    separator = _separator(path, data)
    # A cell ends at a separator or a line end, and counting those is far quicker than parsing.
    check_cells(sum(map(path.read_bytes().count, (separator.encode(), b"\n"))), path.name)
    rows = _rows(path, data, separator)
    header_row, header = next(rows, (0, []))
    if not header:
        start = f" from data.header_row = {data.header_row} on" if data.header_row else ""
        raise InputError(f"{path.name} is empty{start}.")
    names = [name.strip() for name in header[: _filled(header)]]
    if "\0" in "".join(names):
        raise InputError(_other_encoding(path, data))
    width = len(names)
    numbers: list[int] = []
    batches, cells = [], []
    for number, row in rows:
        if len(row) != width and not _filled(row) <= width < len(row):
            raise InputError(_ragged(path.name, (header_row, names), (number, row)))
        numbers.append(number)
        cells += row[:width]
        if len(cells) >= BATCH_CELLS:
            batches.append(pa.array(cells, pa.string()))
            cells = []
    flat = pa.concat_arrays([*batches, pa.array(cells, pa.string())])
    del batches
    _unique(names, path.name)
    columns, warnings = {}, []
    for position, name in enumerate(names):
        column = pc.utf8_trim_whitespace(flat.take(np.arange(position, len(flat), width)))
        if name:
            columns[name] = pa.chunked_array([column])
        elif pc.any(pc.not_equal(column, "")).as_py():
            warnings.append(f"Column {position + 1} of {path.name} has no name and is left out.")
    return TableFile(path.name, columns, np.array(numbers), header_row, tuple(warnings))


def _rows(path: Path, data: DataKeys, separator: str, *, strict: bool = True) -> Iterator[Row]:
    """The rows that hold anything, from the header on."""
    number = 0
    try:
        with path.open(encoding=data.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=strict)
            for number, row in enumerate(reader, start=1):
                if number >= (data.header_row or 1) and any(map(str.strip, row)):
                    yield number, row
    except UnicodeError as error:
        raise InputError(_other_encoding(path, data)) from error
    except LookupError as error:
        raise InputError(f"data.encoding = {data.encoding!r} is not a text encoding.") from error
    except csv.Error as error:
        raise InputError(
            f"{path.name}, row {number + 1}: {error}. Check that row's quotes, and data.separator "
            f"(now {separator!r})."
        ) from error


def _separator(path: Path, data: DataKeys) -> str:
    """The declared separator, or the one that cuts the most opening rows to one width."""
    if data.separator is not None:
        separator = data.separator.replace("\\t", "\t")
        if len(separator) != 1 or separator in '"\r\n':
            raise InputError(f'data.separator is one character, such as ";", not {separator!r}.')
        return separator

    def agreement(separator: str) -> tuple[int, int]:
        sample = islice(_rows(path, data, separator, strict=False), SAMPLE_ROWS)
        try:
            widths = Counter(len(row) for _, row in sample if len(row) > 1)
        except InputError:  # the wrong one can make a wide row one overlong cell
            return 0, 0
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    return max(SEPARATORS, key=agreement)


def _filled(row: list[str]) -> int:
    """A row's width without the empty cells that a spreadsheet leaves at its end."""
    return max((position for position, cell in enumerate(row, start=1) if cell.strip()), default=0)


def _unique(names: Sequence[str], file: str) -> Sequence[str]:
    for name, count in Counter(name.strip().casefold() for name in names).items():
        if name and count > 1:
            raise InputError(
                f"{file} has {count} columns named {name!r} (letter case aside). Rename them, or "
                "set data.header_row if the names are in another row."
            )
    return names


def _ragged(file: str, header: Row, record: Row) -> str:
    (header_row, names), (number, row) = header, record
    return (
        f"{file} is ragged: row {number} has {len(row)} cells, but the header in row {header_row} "
        f"has {len(names)}, starting with {names[0][:40]!r}. If row {header_row} is a title, set "
        "data.header_row to the row of column names, counted from 1. Otherwise repair row "
        f"{number} (a value that holds the separator needs quotes), or set data.separator."
    )


def _other_encoding(path: Path, data: DataKeys) -> str:
    return (
        f"{path.name} is not text in the encoding {data.encoding}. Save it as UTF-8, or set "
        'data.encoding: Excel writes "cp1252" for CSV and "utf-16" for Unicode text.'
    )
