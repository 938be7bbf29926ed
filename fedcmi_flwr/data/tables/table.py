"""A file's named columns, before it is decided what they mean, and how large they may be."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import Limit

MAX_BYTES = 256 * 2**20
MAX_CELLS = 60_000_000
COLUMNS = Limit(5_000_000, "columns", "Save wide data as arrays, in .npz.")
BATCH_CELLS = 2**18  # a Python string costs ten times an Arrow one, so few are alive at once


@dataclass(frozen=True, eq=False)
class TableFile:
    file: str
    columns: dict[str, pa.ChunkedArray]  # in the file's order
    rows: NDArray[np.int64]  # each record's row from 1, as a spreadsheet numbers it
    header_row: int | None = None  # None where no row gives the names
    warnings: tuple[str, ...] = ()
    unnamed: tuple[int, ...] = ()  # the places, from 1, of columns with values but no name
    separator: str | None = None
    categorical: frozenset[str] = frozenset()  # the columns that pandas held as categories

    @cached_property
    def spelling(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.columns}


def check_bytes(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{what} has at least {size:,} bytes, past the limit of {MAX_BYTES // 2**20} MiB for "
            "a table. Use fewer rows or columns, or save arrays as .npz."
        )


def check_cells(cells: int, what: str) -> None:
    if cells > MAX_CELLS:
        raise InputError(
            f"{what} has {cells:,} cells, past the limit of {MAX_CELLS:,} for a table. "
            "Use fewer rows or columns, or save arrays as .npz."
        )


def check_names(names: Sequence[str], file: str) -> None:
    COLUMNS.check(len(names), file)
    for name, count in Counter(name.strip().casefold() for name in names).items():
        if name and count > 1:
            raise InputError(
                f"{file} has {count} columns named {name!r} (letter case aside). Rename them, or "
                "set data.header_row if the names are in another row, or data.columns if in none."
            )
