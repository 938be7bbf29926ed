"""One run's losses at a site, as the sums and tables that may leave it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def sums_of(
    losses: Mapping[str, Array], chosen: Array, grids: Mapping[str, Array], rng: np.random.Generator
) -> dict[str, Array]:
    """Return each loss's "total.NAME" and "fourth.NAME", over the selected and the other records.

    Args:
        chosen: U, for each record.
        grids: For the losses that also get a "table.NAME". Records then come in pairs.

    >>> losses, chosen = {"x": np.array([0, 1, 1, 1])}, np.array([True, False, False, True])
    >>> sums = sums_of(losses, chosen, {"x": np.array([0, 1])}, np.random.default_rng())
    >>> sums["total.x"].tolist(), sums["table.x"].tolist()
    ([[1.0, 2.0]], [[[0.0, 1.0], [0.0, 1.0]]])
    """
    sums = {}
    for name, values in losses.items():
        parts = values[chosen].astype(float), values[~chosen].astype(float)
        sums[f"total.{name}"] = np.array([[part.sum() for part in parts]])
        sums[f"fourth.{name}"] = np.array([[(part**4).sum() for part in parts]])
        if name in grids:
            sums[f"table.{name}"] = _table(*parts, grids[name], rng)[None]
    return sums


def _table(selected: Array, held_out: Array, grid: Array, rng: np.random.Generator) -> Array:
    """Count the pairs at each two points of a grid. It is empty if a loss lies beyond the grid.

    A loss goes to one of its two neighbours at random, which keeps its mean. To share it between
    them would show its very value.
    """
    table, both = np.zeros((len(grid), len(grid))), np.array([selected, held_out])
    if grid[0] <= both.min() and both.max() <= grid[-1]:
        places = np.interp(both, grid, np.arange(len(grid)))
        rows, columns = np.floor(places + rng.random(places.shape)).astype(int)
        np.add.at(table, (rows, columns), 1)
    return table
