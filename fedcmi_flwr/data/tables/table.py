"""A table's named columns, before it is decided what they mean."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedcmi_flwr.data.questions import Question
from fedcmi_flwr.errors import InputError

UNNAMED = "Unnamed: {}"  # as pandas calls a column without a name
MOST_LISTED = 30


@dataclass(frozen=True, eq=False)
class Table:
    """One file's cells.

    Args:
        name: The file, as messages call it.
        frame: Its index is each record's row, counted from 1 as in a spreadsheet.
        header_row: The row that gave the names, if one did.
        separator: That of a delimited file.
    """

    name: str
    frame: pd.DataFrame
    header_row: int | None = None
    separator: str | None = None
    questions: tuple[Question, ...] = ()

    @cached_property
    def spelling(self) -> dict[str, str]:
        """Each column's name, by its `folded` form."""
        return {folded(name): name for name in self.frame.columns}

    def find(self, name: str, key: str) -> str:
        """Return the column that a key names, in any letter case."""
        if folded(name) not in self.spelling:
            raise InputError(
                f"{self.name} has no column {name!r}, which {key} names. {self.list_columns()}"
            )
        return self.spelling[folded(name)]

    def list_columns(self) -> str:
        """Say which columns there are, and which keys would give others."""
        names = listed(repr(name[:60]) for name in self.frame.columns)
        if self.header_row is None:
            return f"Its columns are {names}."
        return (
            f"Row {self.header_row} gives the names {names}. If those are wrong, set "
            f"data.header_row or data.{'separator' if self.separator else 'sheet'}, or "
            "data.columns for a file without names."
        )


def folded(name: str) -> str:
    return name.strip().casefold()


def listed(items: Iterable[str]) -> str:
    """Join items with commas, and count those that are too many to read."""
    items = list(items)
    shown = ", ".join(items[:MOST_LISTED])
    return f"{shown} and {len(items) - MOST_LISTED:,} more" if len(items) > MOST_LISTED else shown


def column_names(header: Sequence[object], file: str) -> list[str]:
    """Return a name for each column, and refuse one that is repeated."""
    names = [str(name).strip() or UNNAMED.format(place) for place, name in enumerate(header)]
    for name, count in Counter(map(folded, names)).items():
        if count > 1:
            raise InputError(
                f"{file} has {count} columns named {name!r} (letter case aside). Rename them, or "
                "set data.header_row if the names are in another row, or data.columns if in none."
            )
    return names


def table_of(frame: pd.DataFrame, name: str) -> Table:
    """Wrap a DataFrame, which is left unchanged. A named index becomes a column."""
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(levels)
    frame = frame.set_axis(column_names(frame.columns.to_flat_index(), name), axis="columns")
    return Table(name, frame.set_axis(pd.RangeIndex(1, len(frame) + 1)))
