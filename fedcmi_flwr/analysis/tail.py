"""A certificate for most new clients, from the worst of those that were measured."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr

from fedcmi_flwr.errors import InputError

SHARE = 0.9


def tail_limit(losses: ArrayLike, share: float = SHARE, failure: float = 0.05) -> float | None:
    """With probability 1 - `failure`, at least `share` of new clients measure at most this loss.

    `losses` are one model's, on K independent clients that it never met. The limit is the j-th
    smallest, for the least j with P(Binomial(K, share) < j) >= 1 - `failure`: it falls short only
    if j clients lie below the true quantile. It needs no range, and ties make it safer. It is None
    below `clients_needed`.

    >>> tail_limit(range(1, 101)), tail_limit(range(28))
    (96.0, None)
    """
    ordered = np.sort(np.asarray(losses, dtype=float), axis=None)
    if np.isnan(ordered).any():
        raise InputError("a client's loss is NaN, and to leave it out could hide the worst")
    if len(ordered) < clients_needed(share, failure):
        return None
    # The largest is enough from `clients_needed` on, whatever rounding says.
    too_low = bdtr(np.arange(len(ordered) - 1), len(ordered), share) < 1 - failure
    return float(ordered[too_low.sum()])


def clients_needed(share: float = SHARE, failure: float = 0.05) -> int:
    """The fewest clients whose worst is a limit: the least K with `share` ** K <= `failure`.

    >>> clients_needed(0.9, 0.05), clients_needed(0.99, 0.05)
    (29, 299)
    """
    if not (0 < share < 1 and 0 < failure < 1):
        raise InputError(f"share and failure must lie between 0 and 1, not {share} and {failure}")
    return math.ceil(math.log(failure) / math.log(share))
