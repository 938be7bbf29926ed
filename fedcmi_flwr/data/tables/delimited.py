"""Delimited text, read by pandas. A scan beforehand finds what pandas would pass over."""

import csv
import gzip
import re
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.data.tables.cells import TEXT, any_matches, as_text, matches
from fedcmi_flwr.data.tables.layout import OPENING_ROWS, is_kept, table_in
from fedcmi_flwr.data.tables.table import Table, table_of
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.study.data_keys import DataKeys

SEPARATORS = ",;\t|"
# Options of data.read: those that the scan shares with pandas, and those that we apply for it.
DIALECT = ("quoting", "quotechar", "escapechar", "doublequote", "skipinitialspace")
APPLIED = ("sep", "delimiter", "encoding", "decimal", "thousands")
AS_TEXT = {"dtype": TEXT, "keep_default_na": False, "index_col": False}
CELL_BYTES = 24  # as text, and then as a number
CHUNK_CELLS = 2**22  # so many are Python strings at a time
CHECK_EVERY = 2**22  # rows
ROWS_WORTH = 0.75  # below 1, since a separator beside an empty cell can pass for prose
SEVERAL_LINES = r"(?s).*[\r\n].*"
LITERAL_QUOTES = setting("read", {"quoting": csv.QUOTE_NONE})


def open_text(path: Path, keys: DataKeys) -> TextIO:
    encoding = keys.read.get("encoding", keys.encoding)
    try:
        if path.suffix.lower() == ".gz":
            return gzip.open(path, "rt", encoding=encoding, newline="")
        return path.open(encoding=encoding, newline="")
    except LookupError as error:
        raise InputError(f"data.encoding = {encoding!r} is not a text encoding.") from error


def read_delimited(path: Path, name: str, keys: DataKeys) -> Table:
    """Read every cell as text, so that 007 stays 007, and NA is missing only where it should be."""
    options: dict[str, Any] = {"skipinitialspace": True} | keys.read
    dialect = {option: options[option] for option in DIALECT if option in options}
    with open_text(path, keys) as text:
        first = text.readline(2**20)
        if "\0" in first:
            raise UnicodeError
        hint = re.match(r'"?sep=([^"\r\n])"?\1*\s*$', first, re.IGNORECASE)  # Excel's
        separator = options.get("sep") or options.get("delimiter") or keys.separator
        separator = separator or (hint[1] if hint else _even_separator(text, dialect, keys))
        separator = separator.replace("\\t", "\t")
        options = {key: value for key, value in options.items() if key not in APPLIED}
        if len(separator) > 1 or options.keys() - {*DIALECT, "na_values"}:
            table = _read_as_told(text, name, keys, options | {"sep": separator})
            return replace(table, separator=separator)
        widths = _widths(text, name, dialect | {"delimiter": separator})
        if not widths.any():
            raise InputError(f"{name} is empty.")
        width = int(widths.max())
        check_memory(len(widths) * width * CELL_BYTES, name)
        text.seek(0)
        layout = {"header": None, "names": range(width), "skip_blank_lines": False}
        chunk = max(1, CHUNK_CELLS // width)
        grid = pd.concat(
            pd.read_csv(text, sep=separator, chunksize=chunk, **AS_TEXT, **layout, **options)
        )
    if hint:
        grid.iloc[0] = ""
    table = table_in(grid, name, keys, widths)
    questions = () if "quoting" in options else _swallowed_rows(table, separator)
    return replace(table, separator=separator, questions=(*table.questions, *questions))


def _even_separator(text: TextIO, dialect: dict[str, Any], keys: DataKeys) -> str:
    """Return the separator that cuts the most opening rows to one width."""

    def agreement(separator: str) -> tuple[int, int]:
        text.seek(0)
        start = (keys.header_row or 1) - 1
        rows = islice(csv.reader(text, delimiter=separator, **dialect), start, start + OPENING_ROWS)
        try:
            widths = Counter(len(row) for row in rows if len(row) > 1)
        except csv.Error:  # the wrong one can make a wide row one overlong cell
            return 0, 0
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    # Without a header, decimal commas can cut rows as evenly as the separator does.
    return max(SEPARATORS[::-1] if keys.columns else SEPARATORS, key=agreement)


def _widths(text: TextIO, name: str, dialect: dict[str, Any]) -> NDArray[np.int64]:
    """Count each row's cells, and refuse quotes that do not enclose a whole cell."""
    text.seek(0)
    widths: list[int] = []
    try:
        for row in csv.reader(text, strict=True, **dialect):
            widths.append(len(row))
            if len(widths) % CHECK_EVERY == 0:  # a .gz does not say how much it holds
                check_memory(sum(widths) * CELL_BYTES, f"The start of {name}")
    except csv.Error as error:
        raise InputError(
            f"{name}, row {len(widths) + 1}: {error}. If quotes are ordinary characters in this "
            "file, set data.read = { quoting = 3 }. Otherwise check that row's quotes, and "
            f"data.separator (now {dialect['delimiter']!r})."
        ) from error
    return np.array(widths, np.int64)


def _read_as_told(text: TextIO, name: str, keys: DataKeys, options: dict[str, Any]) -> Table:
    """Leave the header and the rows to pandas, since data.read says where they are."""
    text.seek(0)
    if keys.header_row:
        options = {"skiprows": keys.header_row - 1} | options
    if keys.columns:
        options = {"names": keys.columns, "header": 0 if keys.header_row else None} | options
    frame = pd.read_csv(text, **(AS_TEXT | {"engine": "python"} | options))
    table = table_of(frame, name)
    table = replace(table, frame=table.frame[is_kept(table.frame.index.to_numpy(), keys)])
    short = table.frame.isna().any(axis="columns")  # this engine pads a row with nulls
    if short.any() and not {"na_values", "keep_default_na"} & options.keys():
        raise InputError(
            f"{name} is ragged: record {short.idxmax()} has too few cells. Repair it, or list it "
            "in data.skip_rows."
        )
    return table


def _swallowed_rows(table: Table, separator: str) -> tuple[Question, ...]:
    """Ask about a cell with about a row's worth of separators for each of its line breaks."""
    # In prose, a space, a dash or a closing quote follows a comma.
    between_cells = re.escape(separator) + ("" if separator == "\t" else r"(?![\s']|--)")
    columns = [cells for _, cells in table.frame.items()]
    for cells in columns if any_matches(columns, SEVERAL_LINES) else ():
        for row, cell in cells[matches(as_text(cells), SEVERAL_LINES)].items():
            worth = ROWS_WORTH * len(re.findall(r"[\r\n]+", cell)) * (table.frame.shape[1] - 1)
            if 0 < worth <= len(re.findall(between_cells, cell)):
                doubt = (
                    f'{table.name}, row {row}: a " opens a cell that seems to hold further rows. '
                    "Are quotes ordinary characters here (3), or do they enclose cells (0)?"
                )
                enclosing = setting("read", {"quoting": csv.QUOTE_MINIMAL})
                return (Question(doubt, (LITERAL_QUOTES, enclosing)),)
    return ()
