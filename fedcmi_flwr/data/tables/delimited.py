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


def read_delimited(text: TextIO, file: str, data: DataKeys) -> TableFile:
    first = text.readline(BLOCK)
    if "\0" in first:
        raise UnicodeError
    hint = re.match(r'"?sep=([^"\r\n])"?\1*\s*$', first, re.IGNORECASE)  # Excel's

    def rows(separator: str, *, strict: bool) -> Iterator[Row]:
        every = islice(_rows(text, file, separator, strict=strict), bool(hint), None)
        return in_use(every, data)

    def agreement(separator: str) -> tuple[int, int]:
        """How many opening rows it cuts to one width, and that width."""
        sample = islice(rows(separator, strict=False), SAMPLE_ROWS)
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
    return replace(from_rows(rows(separator, strict=True), file, data), separator=separator)


def _rows(text: TextIO, file: str, separator: str, *, strict: bool) -> Iterator[Row]:
    text.seek(0)
    number = 0
    try:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        for number, row in enumerate(reader, start=1):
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
