"""Where a table lies in a sheet or a text file: its header, and which rows are records.

pandas would take a title for the header, pad a short row and rename a repeated name.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.data.tables.cells import as_text, matches
from fedcmi_flwr.data.tables.table import Table, column_names, folded
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

OPENING_ROWS = 50  # enough to outvote a title, and to find the names below one


def table_in(
    grid: pd.DataFrame, file: str, keys: DataKeys, widths: NDArray[np.int64] | None = None
) -> Table:
    """Find the table in a grid of cells.

    Args:
        grid: Every row of the file, blank ones too.
        widths: How many cells each row of a text file has.
    """
    grid = grid.set_axis(pd.RangeIndex(1, len(grid) + 1))
    grid = pd.DataFrame({place: as_text(cells) for place, (_, cells) in enumerate(grid.items())})
    filled = np.zeros(len(grid), np.int64)  # each row's width, without empty cells at its end
    for place, cells in grid.items():
        filled[np.asarray(cells.array != "", bool)] = place + 1
    rows = np.flatnonzero(filled) + 1
    rows = rows[(rows >= (keys.header_row or 1)) & ~np.isin(rows, keys.skip_rows or ())]
    if not len(rows):
        start = f" from data.header_row = {keys.header_row} on" if keys.header_row else ""
        raise InputError(f"{file} is empty{start}.")
    opening = grid.loc[rows[:OPENING_ROWS]].to_numpy().tolist()
    header_row = None
    if keys.columns:
        header = keys.columns
        if keys.header_row or _words(opening[0]) == _words(header):
            rows = rows[1:]
    else:
        position = 0 if keys.header_row else _below_title(opening, keys)
        header_row, rows = int(rows[position]), rows[position + 1 :]
        header = opening[position][: filled[header_row - 1]]
    rows = rows[is_kept(rows, keys)]
    if widths is None:  # a sheet's row ends where its last value does
        widths = np.full(len(grid), max(grid.shape[1], len(header)))
    if header_row and _has_row_names(grid, rows, widths, widths[header_row - 1]):
        header = ["", *header]
    elif header_row and len(header) > 1:  # the last columns may have values but no names
        width = min(widths[header_row - 1], filled[rows - 1].max(initial=0))
        header = header + [""] * (width - len(header))
    ragged = rows[(widths[rows - 1] < len(header)) | (filled[rows - 1] > len(header))]
    if len(ragged):
        raise _ragged(file, ragged[0], widths[ragged[0] - 1], header_row, header)
    # Unlike a list of rows, a slice copies nothing.
    is_unbroken = len(rows) and rows[-1] - rows[0] == len(rows) - 1
    frame = grid.loc[rows[0] : rows[-1]] if is_unbroken else grid.loc[rows]
    frame = frame.reindex(columns=range(len(header)), fill_value="")
    frame.columns = column_names(header, file)
    spacers = [
        name
        for name, given in zip(frame.columns, header, strict=True)
        if not given and (frame[name] == "").all()
    ]
    questions = _numbers_as_names(header, file) if header_row and not keys.header_row else ()
    return Table(file, frame.drop(columns=spacers), header_row, questions=questions)


def is_kept(rows: NDArray[np.int64], keys: DataKeys) -> NDArray[np.bool_]:
    """Tell which records data.skip_rows leaves in. It counts from the end where it is negative."""
    skipped = keys.skip_rows or ()
    return ~(np.isin(rows, skipped) | np.isin(np.arange(-len(rows), 0), skipped))


def _below_title(rows: list[list[str]], keys: DataKeys) -> int:
    """Return the first row with the label's name, if all above are too short to be of the table."""
    names = [keys.label] if isinstance(keys.label, str) else keys.label or ["y", "label"]
    if not keys.has_labels:
        names = [keys.text or keys.client or "", *(keys.features or ())]
    widest = 0
    for position, cells in enumerate(map(_words, rows)):
        if cells & _words(names):
            # Above R's row names, the header is one cell short of a record, which may hold a "y".
            return position if widest <= max(1, len(cells) - 2) else 0
        widest = max(widest, len(cells))
    return 0


def _has_row_names(
    grid: pd.DataFrame, rows: NDArray[np.int64], widths: NDArray[np.int64], names: int
) -> bool:
    """Tell whether each record starts with a name of its own, above which R writes nothing."""
    if len(rows) < 2 or (widths[rows - 1] != names + 1).any():
        return False
    first, last = grid[0].loc[rows], grid[names].loc[rows]
    is_value = matches(first, r"-?\d*[.,]\d{2,}|-.*|")
    return bool(first.is_unique and not is_value.any() and (last != "").any())


def _numbers_as_names(header: Sequence[str], file: str) -> tuple[Question, ...]:
    if not (all(re.fullmatch(r"[-\d.,]+", name) for name in header) and "." in "".join(header)):
        return ()
    doubt = (
        f"The first row of {file} holds only numbers. If it is a record, name the columns in "
        "data.columns. If those are the names:"
    )
    return (Question(doubt, (setting("header_row", 1),)),)


def _words(cells: Iterable[str]) -> set[str]:
    return {folded(cell) for cell in cells} - {""}


def _ragged(
    file: str, row: int, width: int, header_row: int | None, header: Sequence[str]
) -> InputError:
    expected = f"data.columns has {len(header)}. Correct that, or"
    if header_row:
        expected = (
            f"the header in row {header_row} has {len(header)}, starting with {header[0][:40]!r}. "
            f"If row {header_row} is a title, set data.header_row to the row of column names, "
            "counted from 1. Otherwise"
        )
    return InputError(
        f"{file} is ragged: row {row} has {width} cells, but {expected} repair row {row} (a value "
        "that holds the separator needs quotes), list it in data.skip_rows if it is a note or a "
        "total, or set data.separator."
    )
