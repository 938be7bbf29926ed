"""Rows that a spreadsheet has besides its records: units below the names, totals at the end."""

import re
from collections.abc import Sequence

import numpy as np

from fedcmi_flwr.data.tables.columns import Column
from fedcmi_flwr.data.tables.table import TableFile
from fedcmi_flwr.errors import InputError

TOTAL = r"((grand|sub) ?)?(totals?|sums?|summe|gesamt|mean|average):?"
FEWEST_TERMS = 10  # of a sum that is no coincidence, in a row that nothing else marks


def refuse_units(table: TableFile, columns: Sequence[Column]) -> None:
    """Stop at a first record with words, and no number, above the columns of numbers."""
    numeric = [
        own for own in columns if np.isfinite(own.parsed[1:]).sum() > max(1, len(own.rows) // 2)
    ]
    words = [own for own in numeric if not own.absent[0]]
    if (
        len(numeric) > 1
        and words
        and not any(
            re.match(r"[-+]?\W?\d[\d\W]*$", _cell(own, 0)) or np.isfinite(own.parsed[0])
            for own in words
        )
    ):
        row = table.rows[0]
        raise InputError(
            f"{table.file}, row {row} looks like a row of units or descriptions: it has "
            f"{_cell(words[0], 0)[:40]!r} above numbers. Leave it out with "
            f"data.skip_rows = [{row}]."
        )


def check_totals(table: TableFile, columns: Sequence[Column]) -> list[str]:
    """Stop at a last row that is one of totals, and warn of one that may be."""
    word = _total_word(table)
    adds_up = any(_adds_up(own, marked=word is not None) for own in columns)
    if not (word or adds_up):
        return []
    evidence = "it holds the sum of a column" if adds_up else f"it says {word!r}"
    message = (
        f"{table.file}, row {table.rows[-1]} looks like a row of totals: {evidence}. Leave it out "
        "with data.skip_rows = [-1], or set data.skip_rows = [] if it is a record."
    )
    if adds_up or any(
        np.isnan(own.parsed[-1]) and np.isfinite(own.parsed[:-1]).all() for own in columns
    ):
        raise InputError(message)
    return [message]


def _total_word(table: TableFile) -> str | None:
    for column in table.columns.values():
        last = column[-1].as_py()
        is_word = isinstance(last, str) and re.fullmatch(TOTAL, last.strip(), re.IGNORECASE)
        if is_word and column.to_pylist().count(last) == 1:
            return last
    return None


def _adds_up(column: Column, *, marked: bool) -> bool:
    values = np.where(column.absent, np.nan, column.parsed)
    terms = values[:-1][np.isfinite(values[:-1]) & (values[:-1] != 0)]
    if len(terms) < 2 or not (marked or (len(terms) >= FEWEST_TERMS and terms.min() > 0)):
        return False
    # One huge value among small ones nearly equals the sum too, and is no total if it recurs.
    close = np.isclose(values[-1], terms.sum(), rtol=1e-3 if marked else 1e-9, atol=0)
    return bool(close and values[-1] not in terms)


def _cell(column: Column, position: int) -> str:
    return str(column.values[position].as_py())
