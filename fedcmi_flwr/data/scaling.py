"""Standardizing a table's numeric columns, and filling in their missing values."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import DataKeys


def is_standardized(dataset: Dataset, data: DataKeys) -> bool:
    """Whether it is a table that `standardize` has work on: to scale it, or only to fill it in."""
    if not (dataset.features or dataset.unscaled):
        return False
    # A declared mean counts even where nothing is missing, so that all real nodes say the same.
    declares_means = data.fills and bool(data.scaling)
    return data.standardize or declares_means or bool(_incomplete(dataset))


def undeclared(dataset: Dataset, data: DataKeys) -> list[str]:
    """The columns whose mean and sd `standardize` would have to fit."""
    declared = _declared(dataset, data)
    needed = dataset.unscaled if data.standardize else _incomplete(dataset)
    return [name for name in needed if name not in declared]


def known_values(dataset: Dataset, name: str, rows: NDArray[Any]) -> NDArray[np.float64]:
    values = dataset.unscaled[name][rows]
    return values[~np.isnan(values)]


def standardize(dataset: Dataset, data: DataKeys, rows: NDArray[Any]) -> Dataset:
    """Scale each numeric column as data.scaling declares, or else by its mean and sd in `rows`.

    A missing value becomes that mean. With data.standardize = false, nothing else is done.
    """
    scaling, warnings = _fit(dataset, data, rows)
    x = dataset.x.copy()
    columns: dict[str, NDArray[np.float64]] = {}

    def prepared(name: str) -> NDArray[np.float64]:
        mean, sd = scaling[name]
        values = np.nan_to_num(dataset.unscaled[name], nan=mean)
        return (values - mean) / sd if data.standardize else values

    for position, name in enumerate(dataset.features):
        if name in scaling:
            x[:, position] = values = prepared(name)
            columns |= {} if data.standardize else {name: values}
    done = replace(dataset, x=x, warnings=(*dataset.warnings, *warnings))
    if not data.standardize:
        applied = {name: (0.0, 1.0, scaling[name][0]) for name in columns}
        return replace(done, unscaled={**dataset.unscaled, **columns}, scaling=applied)
    done = replace(done, unscaled={}, scaling={name: scaling[name] for name in dataset.unscaled})
    if dataset.task != "regression":
        return done
    y = prepared(dataset.label).astype(np.float32)[:, None]
    return replace(done, y=y, unscaled_y=dataset.y, label_scale=scaling[dataset.label][1])


def _fit(
    dataset: Dataset, data: DataKeys, rows: NDArray[Any]
) -> tuple[dict[str, tuple[float, float]], list[Remark]]:
    scaling, warnings = _declared(dataset, data), []
    for name in undeclared(dataset, data):
        values = known_values(dataset, name, rows)
        if not values.size:
            raise InputError(
                f"The column {name!r} has no value to take a mean of. Leave it out with "
                "data.ignore, or declare its [mean, sd] in data.scaling."
            )
        # Compared exactly, since the computed sd of a constant is rounding noise and not always 0.
        constant = (values == values[0]).all()
        mean, sd = (values[0], 1.0) if constant else (values.mean(), values.std())
        scaling[name] = (float(mean), float(sd))
        column = dataset.unscaled[name]
        if data.standardize and constant and np.nanmin(column) < np.nanmax(column):
            text = (
                f"The column {name!r} does not vary in the records that fit the scaling, so it is "
                "only centred. Declare its [mean, sd] in data.scaling."
            )
            warnings.append(Remark("only-centred", text))
    return scaling, warnings


def _incomplete(dataset: Dataset) -> list[str]:
    return [name for name, values in dataset.unscaled.items() if np.isnan(values).any()]


def _declared(dataset: Dataset, data: DataKeys) -> dict[str, tuple[float, float]]:
    names = {name.casefold(): name for name in dataset.unscaled}
    declared = {}
    for key, (mean, sd) in data.scaling.items():
        name = names.get(key.strip().casefold())
        if name is None:
            raise InputError(
                f"data.scaling names {key!r}, which is neither a numeric feature nor a regression "
                f"label. Those are: {', '.join(names.values()) or 'none'}."
            )
        if sd <= 0:
            raise InputError(f"data.scaling.{key} is [mean, sd], and sd must be above 0, not {sd}.")
        declared[name] = (mean, sd)
    return declared
