"""A column's cells as text, numbers or categories, by the same rules for every file format.

Text goes to Arrow's functions directly: through `Series.str`, a wide table takes twice as long.
"""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcmi_flwr.data.labels import declared_positions, name_of
from fedcmi_flwr.data.names import usual_spellings
from fedcmi_flwr.errors import InputError

TEXT = pd.StringDtype("pyarrow")  # a tenth of the memory of Python's strings
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"

Numbers = NDArray[np.float64]  # NaN where one is missing
Flags = NDArray[np.bool_]
Values = Numbers | pd.Categorical


def holds_numbers(column: pd.Series) -> bool:
    """Tell whether a column is stored as numbers, and so has no spelling."""
    return column.dtype.kind in "iuf"


def matches(text: pd.Series, pattern: str) -> Flags:
    """Tell which of the cells that `as_text` gave match a pattern as a whole."""
    return np.asarray(pc.match_substring_regex(pa.array(text.array), f"^(?:{pattern})$"))


def any_matches(columns: Iterable[pd.Series], pattern: str) -> bool:
    """Tell whether any cell of these columns of text matches a pattern as a whole."""
    arrays = [pa.array(column.array) for column in columns]
    chunks = [chunk for array in arrays for chunk in getattr(array, "chunks", [array])]
    cells = pa.chunked_array([chunk.cast(pa.large_string()) for chunk in chunks], pa.large_string())
    return bool(pc.any(pc.match_substring_regex(cells, f"^(?:{pattern})$")).as_py())


def cell_text(value: object) -> str:
    """Return a cell as a clean CSV file would hold it."""
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return name_of(value).encode(errors="backslashreplace").decode()  # Arrow takes no surrogate


def as_text(column: pd.Series) -> pd.Series:
    """Return the cells as text without spaces around it, and with "" for a null."""
    cells = pd.arrays.ArrowStringArray(_text(column))
    return pd.Series(cells, column.index, name=column.name, copy=False)


def _text(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.StringDtype):
        cells = pa.array(column.array)
    else:
        try:
            codes, distinct = pd.factorize(_widened(column) if column.dtype.kind == "f" else column)
        except (TypeError, NotImplementedError) as error:
            raise InputError(
                f"column {column.name!r} holds lists or other objects, but a cell is one number or "
                "one text. Give each item a column, or leave it out with data.ignore."
            ) from error
        names = pa.array(map(cell_text, distinct), pa.large_string())
        cells = names.take(pa.array(codes, mask=codes < 0))
    return pc.utf8_trim_whitespace(cells.cast(pa.large_string())).fill_null("")


def as_prose(column: pd.Series) -> pd.Series:
    """Return the cells as `as_text` does, with one kind of line end."""
    return as_text(column).str.replace("\r\n", "\n")


def as_numbers(column: pd.Series, marks: Sequence[float | str]) -> tuple[Numbers, Flags]:
    """Return each cell's number, or NaN, and which cells are missing.

    Args:
        marks: What stands for a missing value: a number in any spelling, a text in any case.
    """
    words = [str(mark).strip().lower() for mark in marks]
    if holds_numbers(column):
        numbers = _widened(column)
        missing = np.isnan(numbers)
    else:
        text = _text(column)
        numbers = _parsed(pc.if_else(pc.match_substring_regex(text, f"^{NUMBER}$"), text, None))
        missing = np.asarray(pc.is_in(pc.utf8_lower(text), pa.array(words, text.type)))
    if codes := [float(word) for word in words if re.fullmatch(NUMBER, word)]:
        missing = missing | np.isin(numbers, codes)
    return np.where(missing, np.nan, numbers + 0.0), missing  # -0.0 would hash unlike 0.0


def as_categories(
    column: pd.Series,
    missing: Flags,
    declared: Sequence[int | str] | None = None,
    key: str = "data.categories",
) -> pd.Categorical:
    """Return the cells as the `declared` categories, or else as those that the column holds."""
    codes, distinct = pd.factorize(as_text(column).mask(missing))
    names = distinct.tolist()
    if declared is not None:
        categories = list(map(str, declared))
        positions = declared_positions(names, declared, f"column {column.name!r}", key).tolist()
    else:
        usual = usual_spellings(dict(zip(names, np.bincount(codes[codes >= 0]), strict=True)))
        if {name.lower() for name in names} <= {"true", "false"}:
            usual = {name: name.lower() for name in sorted(names, key=str.lower)}
        categories = list(dict.fromkeys(usual.values()))
        if all(re.fullmatch(NUMBER, name) for name in categories):
            categories.sort(key=float)
        position = {name: index for index, name in enumerate(categories)}
        positions = [position[usual[name]] for name in names]
    return pd.Categorical.from_codes(np.array([*positions, -1])[codes], categories)


def _widened(column: pd.Series) -> Numbers:
    """Convert to float64. A float32 goes by its digits, so that 0.1 is the number of its CSV."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype.kind == "f" and column.dtype.itemsize < 8:
        return _parsed(pa.array(column.to_numpy(np.float32, na_value=np.nan)).cast(pa.string()))
    return column.to_numpy(np.float64, na_value=np.nan)


def _parsed(text: pa.Array) -> Numbers:
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
