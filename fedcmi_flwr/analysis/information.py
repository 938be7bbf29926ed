"""What a pair of losses says about the fair bit that orders them.

A level compares an inside loss x with an outside loss y: (train, val) with the bit U, or
(val, unseen) with the bit V. Every function also takes distributions stacked on leading axes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import entr, rel_entr

Floats = NDArray[np.floating[Any]]

# Less information than this is rounding error, which a square root would magnify.
NEGLIGIBLE = 1e-14


@dataclass(frozen=True)
class Terms:
    """A level's five terms. G is y - x, and information is in nats."""

    mi_single: Floats  # I(one column's loss; bit), as in Theorem 5.1
    mi_diff: Floats  # I(the columns' difference; bit), as in Theorem G.1
    mi_pair: Floats  # I(both losses; bit)
    chi2_diff: Floats  # the chi-square analogue of mi_diff
    diff_sq: Floats  # E G^2


def jensen_shannon(p: ArrayLike, q: ArrayLike) -> Floats:
    """I(sample; fair bit) when the bit chooses between distributions p and q, on the last axis.

    >>> float(jensen_shannon([1, 0], [0, 1]).round(4))  # the sample reveals the bit: log 2
    0.6931
    """
    middle = np.add(p, q) / 2
    divergence = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) / 2
    return np.where(divergence < NEGLIGIBLE, 0.0, divergence)[()]


def terms(distribution: ArrayLike, symbols: ArrayLike) -> Terms:
    """The terms of a level whose distribution[..., a, b] is P(x = symbols[a], y = symbols[b]).

    Flipping the bit swaps x and y, so each information is a Jensen-Shannon divergence between a
    distribution and its mirror image.

    >>> level = terms([[0.7, 0.2], [0.0, 0.1]], symbols=[0, 1])
    >>> float(level.mi_diff.round(4)), float(level.diff_sq)
    (0.1386, 0.2)
    """
    joint = np.asarray(distribution, dtype=float)
    values, index = differences(np.asarray(symbols, dtype=float))
    forward = joint.reshape(*joint.shape[:-2], -1) @ np.eye(len(values))[index]
    return terms_of_distributions(joint, forward, values)


def terms_of_distributions(joint: Floats, forward: Floats, values: Floats) -> Terms:
    """`terms`, given also the distribution of y - x over `values`, in order and symmetric."""
    pairs, backward = joint.reshape(*joint.shape[:-2], -1), forward[..., ::-1]
    either = forward + backward
    return Terms(
        mi_single=jensen_shannon(joint.sum(axis=-1), joint.sum(axis=-2)),
        mi_diff=jensen_shannon(forward, backward),
        mi_pair=jensen_shannon(pairs, joint.swapaxes(-1, -2).reshape(pairs.shape)),
        chi2_diff=((forward - backward) ** 2 / np.where(either > 0, either, 1)).sum(axis=-1) / 2,
        diff_sq=forward @ values**2,
    )


def differences(symbols: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """The values of y - x in order, and which of them each flattened pair of symbols has."""
    difference = (symbols[None, :] - symbols[:, None]).ravel()
    # Rounding lets 0.3 - 0.2 and 0.2 - 0.1 be one value.
    rounded = np.round(difference / (np.ptp(symbols) or 1.0), 9)
    _, first, index = np.unique(rounded, return_index=True, return_inverse=True)
    return difference[first], index


def mutual_information(tables: Floats) -> Floats:
    """I(row; column) of counts or distributions [..., row, column], with no correction for bias.

    >>> float(mutual_information(np.array([[5.0, 0.0], [0.0, 5.0]])).round(4))
    0.6931
    """
    total = tables.sum(axis=(-2, -1), keepdims=True)
    distribution = tables / np.where(total > 0, total, 1)
    margins = entr(distribution.sum(axis=-1)).sum(axis=-1) + entr(distribution.sum(axis=-2)).sum(
        axis=-1
    )
    information = margins - entr(distribution).sum(axis=(-2, -1))
    return np.where(information < NEGLIGIBLE, 0.0, information)
