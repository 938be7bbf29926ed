"""A table's features as a model's inputs. Training and prediction both encode them here."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Column
from fedcmi_flwr.data.tables.cells import Values, as_categories, as_numbers
from fedcmi_flwr.data.tables.decimals import with_decimal_points
from fedcmi_flwr.data.tables.table import table_of
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory


def encode(
    columns: Sequence[Column], values: Mapping[str, Values], records: int
) -> NDArray[np.float32]:
    """Return one input for each number, indicator and category. A missing category sets none."""
    width = sum(len(column.features) for column in columns)
    check_memory(4 * records * width, "the table, one-hot encoded,", "Use data.ignore.")
    x = np.zeros((records, width), np.float32)
    start = 0
    for column in columns:
        cells = values[column.name]
        if isinstance(cells, pd.Categorical):
            known = np.flatnonzero(cells.codes >= 0)
            x[known, start + cells.codes[known].astype(np.int64)] = 1
        else:
            x[:, start] = cells
            if column.indicator:
                x[:, start + 1] = np.isnan(cells)
        start += len(column.features)
    return x


def encode_rows(
    frame: object,
    columns: Sequence[Column],
    scaling: Mapping[str, Sequence[float]],
    *,
    fill: bool,
    decimal: str | None,
) -> NDArray[np.float32]:
    """Prepare new rows as the training records were.

    Args:
        columns: The schema that was fitted to the training records.
        scaling: As in `Dataset.scaling`.
        fill: Whether missing values were filled in.
        decimal: data.decimal, for numbers that come as text.
    """
    if not isinstance(frame, pd.DataFrame):
        raise InputError("the model was trained on a table, so pass a DataFrame with its columns")
    table = table_of(frame, "the DataFrame")
    names = {column: table.find(column.name, "the model") for column in columns}
    numeric = [name for column, name in names.items() if column.categories is None]
    table = with_decimal_points(table, numeric, decimal, are_quantities=True)
    if table.questions:
        raise InputError(f"{table.questions[0].doubt} Pass that column as numbers.")
    values: dict[str, Values] = {}
    fillers = {}
    for column, name in names.items():
        cells = table.frame[name]
        numbers, missing = as_numbers(cells, column.missing_values)
        unusable = missing & (not fill)
        if column.categories is not None:
            values[column.name] = as_categories(cells, missing, column.categories, "the model")
        else:
            mean, sd, *filler = scaling.get(column.name, (0.0, 1.0))
            values[column.name] = (np.where(missing, np.nan, numbers) - mean) / sd
            fillers[column.name] = filler[0] if filler else 0.0
            unusable |= ~np.isfinite(numbers) & ~(missing & (column.name in scaling))
        if unusable.any():
            raise InputError(
                f"row {unusable.argmax() + 1} has {cells.iloc[unusable.argmax()]!r} in column "
                f"{name!r}, for which the model has no value"
            )
    x = encode(columns, values, len(frame))
    filler_of_input = [fillers.get(name, 0) for column in columns for name in column.features]
    return np.where(np.isnan(x), np.array(filler_of_input, np.float32), x)
