"""Real-valued losses as a few symbols, so that their distributions can be counted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis.information import Floats

MOST = 16
# Closer together in the upper tail, where losses lie far apart.
QUANTILES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.87, 0.93, 0.97, 0.99, 0.997, 0.999, 1)


@dataclass(frozen=True)
class Share:
    """For each loss, a symbol and the share of the loss that is counted there."""

    index: NDArray[np.intp]
    weight: Floats


def alphabet(losses: Floats, *, even: bool = False) -> Floats:
    """The distinct losses if there are at most 16, and otherwise a grid from the least to the most.

    Unless it is `even` the grid follows the quantiles, so one huge loss does not blur the rest.

    >>> alphabet(np.array([0.5, 0.0, 0.5])).tolist()
    [0.0, 0.5]
    """
    distinct = np.unique(losses)
    if len(distinct) <= MOST:
        return distinct
    if even:
        return np.linspace(distinct[0], distinct[-1], MOST)
    return np.unique(np.quantile(losses, QUANTILES))


def split(losses: Floats, symbols: Floats) -> list[Share]:
    """Share each loss linearly between the symbols on either side of it.

    That keeps every mean, and with it the bounds. Hard bins would not: two losses in one bin have
    a gap and no information.

    >>> [(int(s.index), float(s.weight)) for s in split(np.array(0.25), np.array([0.0, 1.0]))]
    [(0, 0.75), (1, 0.25)]
    """
    below = np.searchsorted(symbols, losses, side="right") - 1
    above = np.minimum(below + 1, len(symbols) - 1)
    if not (beyond := losses - symbols[below]).any():
        return [Share(below, np.ones_like(beyond))]
    # Not np.interp, whose slope overflows between the tiny losses of a very confident model.
    excess = beyond / np.where(above > below, symbols[above] - symbols[below], 1)
    return [Share(below, 1 - excess), Share(above, excess)]


def pairs(x: Floats, y: Floats, symbols: Floats) -> list[Share]:
    """`split` for pairs of losses, indexed into the flattened table [x's symbol, y's symbol]."""
    seconds = split(y, symbols)
    return [
        Share(first.index * len(symbols) + second.index, first.weight * second.weight)
        for first in split(x, symbols)
        for second in seconds
    ]


def count(shares: list[Share], group: NDArray[Any], groups: int, symbols: int) -> Floats:
    """The weight [groups, symbols] that falls on each symbol in each group of losses."""
    counts = np.zeros(groups * symbols)
    for share in shares:
        cell = group * symbols + share.index
        counts += np.bincount(cell.ravel(), share.weight.ravel(), len(counts))
    return counts.reshape(groups, symbols)
