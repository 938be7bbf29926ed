"""Rows of cells as named columns: which row gives the names, and which cells belong to them."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcmi_flwr.data.tables.table import BATCH_CELLS, COLUMNS, TableFile, check_cells, check_names
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

SAMPLE_ROWS = 50  # enough to outvote a title, and to find the names below one

Row = tuple[int, list[str]]  # its number from 1, and its cells


def in_use(rows: Iterable[Row], data: DataKeys) -> Iterator[Row]:
    """The rows that hold anything, from data.header_row on."""
    first, skipped = data.header_row or 1, set(data.skip_rows or ())
    return (
        (number, row)
        for number, row in rows
        if number >= first and number not in skipped and any(map(str.strip, row))
    )


def from_rows(rows: Iterator[Row], file: str, data: DataKeys, *, pad: bool = False) -> TableFile:
    """With `pad`, a row may end early, as a sheet's does, and never has a row name."""
    opening = list(islice(rows, SAMPLE_ROWS))
    if not opening:
        start = f" from data.header_row = {data.header_row} on" if data.header_row else ""
        raise InputError(f"{file} is empty{start}.")
    COLUMNS.check(_filled(opening[0][1]), file)
    header_row, names, opening = _header(opening, data)
    warnings, first = [], 0
    if (
        header_row
        and all(re.fullmatch(r"[-\d.,]+", name) for name in names)
        and "." in "".join(names)
    ):
        warnings.append(
            f"Row {header_row} of {file} is taken for names, but holds only numbers. If it is a "
            "record, name the columns in data.columns."
        )
    from_end = {row for row in data.skip_rows or () if row < 0}
    sample = opening[: max(2, len(opening) - len(from_end))]  # a short file's may end in a footnote
    if header_row and not pad and _has_row_names(sample, len(names)):
        names, first = ["", *names], 1
        warnings.append(
            f"{file} has one more column than names, so the first is taken for R's row names. If "
            "another name is lacking, list them all in data.columns, and set data.header_row."
        )
    check_names(names, file)
    numbers, flat = _cells(chain(opening, rows), (header_row, names), file, from_end, pad=pad)
    columns, unnamed = {}, []
    for position, name in enumerate(names[first:], first):
        column = pc.utf8_trim_whitespace(flat.take(np.arange(position, len(flat), len(names))))
        if name:
            columns[name] = pa.chunked_array([column])
        elif pc.any(pc.not_equal(column, "")).as_py():
            unnamed.append(position + 1)
    return TableFile(file, columns, numbers, header_row, tuple(warnings), tuple(unnamed))


def _header(opening: list[Row], data: DataKeys) -> tuple[int | None, list[str], list[Row]]:
    """The row that gives the names, those names, and the opening records."""
    if data.columns:
        repeats = _folded(opening[0][1]) == _folded(data.columns)
        return (
            None,
            [name.strip() for name in data.columns],
            opening[bool(data.header_row or repeats) :],
        )
    position = 0 if data.header_row else _below_title([row for _, row in opening], data)
    number, row = opening[position]
    return number, [name.strip() for name in row[: _filled(row)]], opening[position + 1 :]


def _below_title(rows: list[list[str]], data: DataKeys) -> int:
    """The first row with the label's name, if all above are too short to be names or records."""
    given = [data.label] if isinstance(data.label, str) else data.label or ["y", "label"]
    if not data.has_labels:
        given = [data.text or data.client or "", *(data.features or ())]
    wanted, widest = set(_folded(given)), 0
    for position, cells in enumerate(map(_folded, rows)):
        if wanted.intersection(cells):
            # Above R's row names, the header is one cell short of a record, which may hold a "y".
            return position if widest <= max(1, len(cells) - 2) else 0
        widest = max(widest, len(cells))
    return 0


def _has_row_names(records: list[Row], width: int) -> bool:
    """Whether each record starts with a name of its own, above which R writes nothing."""
    rows = [row for _, row in records]
    return (
        all(len(row) == width + 1 for row in rows)
        and any(row[-1].strip() for row in rows)
        and len({row[0] for row in rows}) == len(rows) > 1
        and not any(re.fullmatch(r"-?\d*[.,]\d{2,}|-.*|", row[0]) for row in rows)
    )


def _cells(
    rows: Iterable[Row],
    header: tuple[int | None, list[str]],
    file: str,
    from_end: set[int],
    *,
    pad: bool,
) -> tuple[NDArray[np.int64], pa.Array]:
    """Each record's row, and all their cells in turn.

    The records at `from_end` are about to be skipped, and so may have any width.
    """
    width = len(header[1])
    numbers: list[int] = []
    batches, cells = [], []
    ragged: dict[int, str] = {}
    for number, row in rows:
        if pad:
            row += [""] * (width - len(row))
        if len(row) != width and not _filled(row) <= width < len(row):
            ragged[len(numbers)] = _ragged(file, header, (number, row))
            row = [""] * width
        numbers.append(number)
        if len(ragged) > len(from_end):
            break  # they cannot all be skipped
        cells += row[:width]
        if len(cells) >= BATCH_CELLS:
            check_cells(len(numbers) * width, f"The start of {file}")
            batches.append(pa.array(cells, pa.string()))
            cells = []
    for position, message in ragged.items():
        if position - len(numbers) not in from_end:
            raise InputError(message)
    return np.array(numbers, np.int64), pa.concat_arrays([*batches, pa.array(cells, pa.string())])


def _folded(cells: Iterable[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells if cell.strip()]


def _filled(row: list[str]) -> int:
    """A row's width without the empty cells that a spreadsheet leaves at its end."""
    return max((position for position, cell in enumerate(row, start=1) if cell.strip()), default=0)


def _ragged(file: str, header: tuple[int | None, list[str]], record: Row) -> str:
    (header_row, names), (number, row) = header, record
    expected = f"data.columns has {len(names)}. Correct that, or"
    if header_row:
        expected = (
            f"the header in row {header_row} has {len(names)}, starting with {names[0][:40]!r}. If "
            f"row {header_row} is a title, set data.header_row to the row of column names, counted "
            "from 1. Otherwise"
        )
    return (
        f"{file} is ragged: row {number} has {len(row)} cells, but {expected} repair row {number} "
        "(a value that holds the separator needs quotes), list it in data.skip_rows if it is a "
        "note or a total, or set data.separator."
    )
