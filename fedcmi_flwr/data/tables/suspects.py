"""Warnings about features that are probably in a table by accident."""

from math import lgamma
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.names import spelled_alike
from fedcmi_flwr.data.tables.columns import Text

FEWEST_RECORDS = 8  # in fewer, any column can look like anything
COPY_CORRELATION = 0.9999
RECORDS_A_VALUE = 10  # with fewer, repeated records alone would tie values to labels
CHANCE = 1e-6


def suspicion(
    name: str,
    feature: NDArray[np.float64] | Text,
    y: NDArray[Any],
    client: Text | None,
) -> str | None:
    """Why a feature should perhaps be left out, if there is a reason."""
    values = feature.codes if isinstance(feature, Text) else feature
    known = values >= 0 if isinstance(feature, Text) else ~np.isnan(values)
    values, y = values[known], y[known]
    if len(values) < FEWEST_RECORDS or (values == values[0]).all():
        return None
    whole = not (values % 1).any()
    if _renames(values, y) if y.ndim == 1 else any(_rescales(values, own) for own in y.T):
        likeness = "a copy of the label, which would hide every gap"
    elif whole and _counts_rows(values):
        likeness = "a row number, which says nothing about new records"
    # A client's own measurements are also one value each, but are seldom whole numbers.
    elif whole and client is not None and _renames(values, client.codes[known]):
        likeness = "a copy of the client column, which says nothing about unseen clients"
    elif _determines(values, y, ordered=not isinstance(feature, Text)):
        return (
            f"Column {name!r} by itself determines the label, which hides every gap. If it is not "
            f'known before the label is, add "{name}" to data.ignore.'
        )
    elif isinstance(feature, Text) and (alike := spelled_alike(feature.names)):
        return f"Column {name!r} has both {alike[0]!r} and {alike[1]!r}. Each is its own category."
    else:
        return None
    return f'Column {name!r} looks like {likeness}. To leave it out, add "{name}" to data.ignore.'


def _renames(values: NDArray[Any], codes: NDArray[np.int64]) -> bool:
    """Whether each code has a value of its own."""
    value_of = np.zeros(codes.max() + 1, values.dtype)
    value_of[codes] = values
    return bool((value_of[codes] == values).all()) and (
        len(np.unique(values)) == len(np.unique(codes))
    )


def _determines(values: NDArray[Any], y: NDArray[Any], *, ordered: bool) -> bool:
    """Whether, beyond chance, each value has one label, or thresholds part the classes."""
    if y.ndim == 2:
        return any(_determines(values, own, ordered=False) for own in y.T)
    order = np.argsort(values)
    new_value, new_label = np.diff(values[order]) != 0, np.diff(y[order]) != 0
    if (new_label & ~new_value).any() or not new_label.any():
        return False
    counts = np.unique(y, return_counts=True)[1]
    shares, groups = counts / len(y), 1 + new_value.sum()
    if ordered and new_label.sum() == len(counts) - 1:
        # Of the orders that the labels could have, only those with each class in one run count.
        orders = lgamma(len(y) + 1) - sum(lgamma(count + 1) for count in counts)
        if lgamma(len(counts) + 1) - orders < np.log(CHANCE):
            return True
    by_chance = shares.max() ** (len(y) - groups)
    return bool(groups * RECORDS_A_VALUE <= len(y) and by_chance < CHANCE)


def _rescales(values: NDArray[Any], target: NDArray[Any]) -> bool:
    return bool(np.ptp(target) and abs(np.corrcoef(values, target)[0, 1]) > COPY_CORRELATION)


def _counts_rows(values: NDArray[Any]) -> bool:
    """Whether whole numbers only ever rise or fall, or are consecutive numbers shuffled."""
    steps = np.diff(values)
    if (steps > 0).all() or (steps < 0).all():
        return True
    return bool(np.ptp(values) == len(values) - 1 and len(np.unique(values)) == len(values))
