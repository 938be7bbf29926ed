"""Standardizing a table's numeric features and a regression label."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study import Data


def undeclared(dataset: Dataset, data: Data) -> list[str]:
    """The columns whose mean and sd `standardize` would have to fit."""
    declared = _declared(dataset, data)
    return [name for name in _columns(dataset) if data.standardize and name not in declared]


def standardize(dataset: Dataset, data: Data, rows: NDArray[Any]) -> Dataset:
    """Scale each numeric column as data.scaling declares, or else by its mean and sd in `rows`.

    With data.standardize off nothing is fitted, and only declared columns change.
    """
    columns = _columns(dataset)
    scaling: dict[str, tuple[Any, float]] = {
        **{name: _fit(columns[name][rows], name) for name in undeclared(dataset, data)},
        **_declared(dataset, data),
    }
    if not scaling and not dataset.unscaled:
        return dataset
    x = dataset.x.copy() if dataset.features else dataset.x
    for position, name in enumerate(dataset.features):
        if name in scaling:
            mean, sd = scaling[name]
            x[:, position] = (columns[name] - mean) / sd
    if dataset.label not in scaling:
        return replace(dataset, x=x, unscaled={})
    mean, sd = scaling[dataset.label]
    y = ((columns[dataset.label] - mean) / sd).astype(np.float32).reshape(dataset.y.shape)
    return replace(dataset, x=x, y=y, label_scale=dataset.label_scale * sd, unscaled={})


def _columns(dataset: Dataset) -> dict[str, NDArray[np.float64]]:
    """Everything that can be scaled, by name."""
    columns = dict(dataset.unscaled)
    if dataset.classes is None:
        columns.setdefault(dataset.label, dataset.y.astype(np.float64))
    return columns


def _declared(dataset: Dataset, data: Data) -> dict[str, tuple[float, float]]:
    names = {name.casefold(): name for name in _columns(dataset)}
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


def _fit(values: NDArray[np.float64], name: str) -> tuple[Any, float]:
    if len(values) == 0:
        raise InputError(
            f"No records are left to fit the scaling of {name!r}. Declare its [mean, sd] in "
            "data.scaling."
        )
    # Compared exactly, since the computed sd of a constant is rounding noise and not always 0.
    if (values == values[0]).all():
        return values[0], 1.0
    # Several outputs share one sd: only then does one factor restore the squared loss's units.
    return values.mean(axis=0), float(np.sqrt(values.var(axis=0).mean()))
