"""Cutting delimited text into rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TextIO

from fedcmi_flwr.data.tables.grid import SAMPLE_ROWS, Row, from_rows, in_use
from fedcmi_flwr.data.tables.table import TableFile, check_cells
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

SEPARATORS = ",;\t|"
BLOCK = 2**20
ROWS_WORTH = 0.75  # below 1, since a separator beside an empty cell can pass for prose


def read_delimited(text: TextIO, file: str, data: DataKeys) -> TableFile:
    first = text.readline(BLOCK)
    if "\0" in first:
        raise UnicodeError
    hint = re.match(r'"?sep=([^"\r\n])"?\1*\s*$', first, re.IGNORECASE)  # Excel's

    def rows(separator: str, merged: list[int], *, strict: bool) -> Iterator[Row]:
        every = islice(_rows(text, file, separator, merged, strict=strict), bool(hint), None)
        return in_use(every, data)

    def agreement(separator: str) -> tuple[int, int]:
        """How many opening rows it cuts to one width, and that width."""
        sample = islice(rows(separator, [], strict=False), SAMPLE_ROWS)
        try:
            widths = Counter(len(row) for _, row in sample if len(row) > 1)
        except InputError:  # the wrong one can make a wide row one overlong cell
            return 0, 0
        return max(((count, width) for width, count in widths.items()), default=(0, 0))

    # Without a header, decimal commas can cut rows as evenly as the separator does.
    candidates = SEPARATORS[::-1] if data.columns else SEPARATORS
    separator = _declared(data) or (hint[1] if hint else max(candidates, key=agreement))
    # A cell ends at a separator or a line end, and counting those is far quicker than parsing.
    text.seek(0)
    blocks = iter(lambda: text.read(BLOCK), "")
    check_cells(sum(block.count(separator) + block.count("\n") for block in blocks), file)
    merged: list[int] = []
    table = from_rows(rows(separator, merged, strict=True), file, data)
    warnings = [
        f"{file}, row {number} has a cell that seems to hold further rows ({len(merged):,} such in "
        'all), which then are no records. If a stray " opens it, put that value in quotes and '
        "double the quotes inside."
        for number in merged[:1]
    ]
    return replace(table, separator=separator, warnings=(*table.warnings, *warnings))


def _holds_rows(cell: str, width: int, separator: str) -> bool:
    """Whether it has about a row's worth of separators for each of its line breaks."""
    breaks = len(re.findall(r"[\r\n]+", cell))
    # In prose, a space, a dash or a closing quote follows a comma.
    prose = "" if separator == "\t" else r"(?![\s']|--)"
    separators = len(re.findall(re.escape(separator) + prose, cell))
    return 0 < ROWS_WORTH * breaks * (width - 1) <= separators


def _rows(
    text: TextIO, file: str, separator: str, merged: list[int], *, strict: bool
) -> Iterator[Row]:
    """Rows that may have swallowed others are noted in `merged`."""
    text.seek(0)
    number = line = 0
    try:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        for number, row in enumerate(reader, start=1):
            several_lines, line = reader.line_num > line + 1, reader.line_num
            if several_lines and any(_holds_rows(cell, len(row), separator) for cell in row):
                merged.append(number)
            yield number, row
    except csv.Error as error:
        raise InputError(
            f"{file}, row {number + 1}: {error}. Check that row's quotes, and data.separator "
            f"(now {separator!r})."
        ) from error


def _declared(data: DataKeys) -> str | None:
    if data.separator is None:
        return None
    separator = data.separator.replace("\\t", "\t")
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f'data.separator is one character, such as ";", not {separator!r}.')
    return separator
