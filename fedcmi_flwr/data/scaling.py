"""Standardizing a table's numeric features and a regression label."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys


def is_standardized(dataset: Dataset, data: DataKeys) -> bool:
    """Whether it is a table with features or a regression label, and scaling is not turned off."""
    return bool(dataset.features or dataset.unscaled) and data.standardize


def undeclared(dataset: Dataset, data: DataKeys) -> list[str]:
    """The columns whose mean and sd `standardize` would have to fit."""
    declared = _declared(dataset, data)
    return [name for name in dataset.unscaled if name not in declared]


def standardize(dataset: Dataset, data: DataKeys, rows: NDArray[Any]) -> Dataset:
    """Scale each numeric column as data.scaling declares, or else by its mean and sd in `rows`."""
    columns, warnings = dataset.unscaled, list(dataset.warnings)
    scaling = _declared(dataset, data)
    for name in undeclared(dataset, data):
        values = columns[name][rows]
        # Compared exactly, since the computed sd of a constant is rounding noise and not always 0.
        constant = (values == values[0]).all()
        scaling[name] = (values[0], 1.0) if constant else (values.mean(), float(values.std()))
        if constant and (columns[name] != values[0]).any():
            warnings.append(
                f"The column {name!r} does not vary in the records that fit the scaling, so it is "
                "only centred. Declare its [mean, sd] in data.scaling."
            )

    def scaled(name: str) -> NDArray[np.float32]:
        mean, sd = scaling[name]
        return ((columns[name] - mean) / sd).astype(np.float32)

    x = dataset.x.copy()
    for position, name in enumerate(dataset.features):
        if name in scaling:
            x[:, position] = scaled(name)
    dataset = replace(dataset, x=x, unscaled={}, warnings=tuple(warnings))
    if dataset.task != "regression":
        return dataset
    return replace(dataset, y=scaled(dataset.label)[:, None], label_scale=scaling[dataset.label][1])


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
