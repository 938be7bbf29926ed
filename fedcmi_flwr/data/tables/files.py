"""Reading a table's file, in any of the formats, into named columns."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedcmi_flwr.data.tables import table as limits
from fedcmi_flwr.data.tables.delimited import read_delimited
from fedcmi_flwr.data.tables.json_lines import read_json_lines
from fedcmi_flwr.data.tables.table import TableFile, check_bytes, check_cells, check_names
from fedcmi_flwr.data.tables.workbook import read_workbook
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import Limit
from fedcmi_flwr.study.data_keys import JSON_LINES, DataKeys, format_of

PARQUET = Limit(8 * 2**30, "bytes once unpacked", "Leave out the columns that are not used.")


def read_columns(path: Path, data: DataKeys) -> TableFile:
    try:
        check_bytes(path.stat().st_size, path.name)
        if format_of(path) == ".parquet":
            table = _read_parquet(path)
        elif format_of(path) == ".xlsx":
            table = read_workbook(path, data)
        else:
            with _text(path, data) as text:
                is_json = format_of(path) in JSON_LINES
                table = (
                    read_json_lines(text, path.name)
                    if is_json
                    else read_delimited(text, path.name, data)
                )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path.name} is not an intact gzip file: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read data.source {path}: {error.strerror or error}") from error
    table = _without(table, data.skip_rows) if data.skip_rows else table
    if len(table.rows) == 0:
        raise InputError(f"{path.name} has no records.")
    return table


@contextmanager
def _text(path: Path, data: DataKeys) -> Iterator[TextIOWrapper]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = file.read(limits.MAX_BYTES + 1)
    check_bytes(len(content), f"{path.name}, unpacked,")
    try:
        text = TextIOWrapper(BytesIO(content), data.encoding, newline="")
    except (LookupError, ValueError) as error:
        raise InputError(f"data.encoding = {data.encoding!r} is not a text encoding.") from error
    try:
        yield text
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not text in the encoding {data.encoding}. Save it as UTF-8, or set "
            'data.encoding: Excel writes "cp1252" for CSV and "utf-16" for Unicode text.'
        ) from error


def _read_parquet(path: Path) -> TableFile:
    try:
        with pq.ParquetFile(path) as file:
            check_cells(file.metadata.num_rows * file.metadata.num_columns, path.name)
            PARQUET.check(_unpacked_bytes(file.metadata), path.name)
            check_names(file.schema_arrow.names, path.name)
            # As dictionaries, repeated text stays as small in memory as it is on disk.
            table = pq.read_table(path, read_dictionary=file.schema_arrow.names)
    except MemoryError:
        raise
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{path.name} is not a Parquet file that can be read: {error}") from error
    columns = {
        name.strip(): column
        for name, column in zip(table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level_")  # the unnamed index of a DataFrame
    }
    rows = np.arange(1, table.num_rows + 1)
    return TableFile(path.name, columns, rows, categorical=_categorical(table.schema))


def frame_columns(frame: Any, data: DataKeys, name: str) -> TableFile:
    check_names(list(frame.columns), name)
    dense = frame.apply(
        lambda cells: cells.sparse.to_dense() if hasattr(cells, "sparse") else cells
    )
    try:
        table = pa.Table.from_pandas(dense, preserve_index=False)
    except (ValueError, pa.ArrowException) as error:
        raise InputError(f"{name} needs numbers or text in each column: {error.args}") from error
    if not table.num_rows:
        raise InputError(f"{name} has no records.")
    columns = {key.strip(): table[key] for key in table.column_names}
    rows = np.arange(1, table.num_rows + 1)
    whole = TableFile(name, columns, rows, categorical=_categorical(table.schema))
    return _without(whole, data.skip_rows) if data.skip_rows else whole


def _categorical(schema: pa.Schema) -> frozenset[str]:
    """Parquet stores categories that are numbers as plain numbers, but pandas leaves a note."""
    try:
        described = schema.pandas_metadata["columns"]
        return frozenset(
            str(own["name"]).strip() for own in described if own["pandas_type"] == "categorical"
        )
    except (LookupError, RecursionError, TypeError, ValueError):  # there is none, or it is damaged
        return frozenset()


def _unpacked_bytes(metadata: pq.FileMetaData) -> int:
    """A list's items count too, since a run of equal ones takes no room in the file."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    return sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)


def _without(table: TableFile, rows: list[int]) -> TableFile:
    """Rows by their number, or from the end if that is negative."""
    from_end = np.arange(-len(table.rows), 0)
    kept = ~(np.isin(table.rows, rows) | np.isin(from_end, rows))
    columns = {name: column.filter(kept) for name, column in table.columns.items()}
    return replace(table, columns=columns, rows=table.rows[kept])
