"""The groups of records, such as by sex or age band, for which results are also given."""

import numpy as np
import pandas as pd

from fedcmi_flwr.data.dataset import Grouping
from fedcmi_flwr.data.labels import name_of
from fedcmi_flwr.data.tables.cells import as_categories, as_numbers
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import Marks

MOST_VALUES, MOST_GROUPS = 12, 100  # with more values than the first, numbers are cut into bands


def grouping(column: pd.Series, marks: Marks) -> Grouping:
    """Return each record's value in a column, or its band. One without a value is in no group."""
    numbers, missing = as_numbers(column, marks)
    known = numbers[~missing]
    if np.isfinite(known).all() and len(np.unique(known)) > MOST_VALUES:
        # By the first digit, so that real nodes have the same bands without agreeing on any.
        widths = 10.0 ** np.floor(np.log10(np.maximum(np.abs(known), 1)))
        bands = np.column_stack([np.floor(known / widths) * widths, widths])
        distinct, codes = np.unique(bands, axis=0, return_inverse=True)
        names = [
            f"{name_of(low)} to under {name_of(low + width)}" for low, width in distinct.tolist()
        ]
        every = np.full(len(numbers), -1)
        every[~missing] = codes.ravel()
        return Grouping(tuple(names), every)
    values = as_categories(column, missing)
    if len(values.categories) > MOST_GROUPS:
        raise InputError(
            f"data.groups: {column.name!r} has {len(values.categories):,} values, and at most "
            f"{MOST_GROUPS} can be groups."
        )
    return Grouping(tuple(values.categories), values.codes.astype(np.int64))
