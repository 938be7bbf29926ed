"""Bounds on expected risk from information terms. Every function broadcasts over arrays.

A step turns a level's inside risk `a` and its information into a bound on its outside risk.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import rel_entr

from fedcmi_flwr.analysis.information import Floats, Terms

BOUNDS = ("sqrt", "fast", "js", "kl", "chi2", "moment")


def fast(a: ArrayLike, info: ArrayLike) -> Floats:
    """Theorem 5.1's step with its best constants, from `mi_single`. It can exceed 1.

    The least of (2 info - a log(2 - e^t)) / t over t is the root b >= a of psi(a, b) = 2 info.

    >>> float(fast(0.1, 0.01).round(6))
    0.210172
    """
    return _largest(lambda a, b: _psi(a, b) / 2, a, info, 4 * np.add(a, np.multiply(2, info)) + 1)


def js(a: ArrayLike, info: ArrayLike) -> Floats:
    """The largest b with JS(Bernoulli a, Bernoulli b) <= `mi_single`, by data processing.

    >>> float(js(0.0, np.log(2)).round(6))  # the loss reveals the bit
    1.0
    """
    return _largest(lambda a, b: (_psi(a, b) + _psi(1 - a, 1 - b)) / 2, a, info, 1.0)


def kl(a: ArrayLike, info: ArrayLike) -> Floats:
    """Hellström and Durisi's step: the largest b with kl(a, (a + b) / 2) <= `mi_pair`.

    >>> float(kl(0.0, np.log(4 / 3)).round(6))  # kl(0, 1/4)
    0.5
    """
    return _largest(lambda a, b: _bernoulli_kl(a, (a + b) / 2), a, info, 1.0)


def fast_constants(a: float, info: float) -> tuple[float, float] | None:
    """The (multiplier, divisor) of Theorem 5.1 for which multiplier a + info / divisor is least.

    They are (C1, C3) at the participation level and (C2, C4) at the out-of-sample level. With no
    risk or no information the least value is a limit that no constants attain.

    >>> [round(constant, 4) for constant in fast_constants(0.1, 0.01)]
    [1.4437, 0.152]
    """
    if a <= 0 or info <= 0:
        return None
    b = float(fast(a, info))
    t = np.log(2 * b / (a + b))
    return float(np.log((a + b) / (2 * a)) / t), float(t / 2)


def gap_bounds(train: float | Floats, part: Terms, out: Terms) -> dict[str, Floats]:
    """Each of `BOUNDS` on the total gap, from the training risk and the two levels' terms.

    `sqrt` is Theorem G.1 and `fast` is Theorem 5.1. They, `js` and `kl` need losses in [0, 1].
    """
    return {
        "sqrt": np.sqrt(2 * part.mi_diff) + np.sqrt(2 * out.mi_diff),
        "fast": fast(fast(train, out.mi_single), part.mi_single) - train,
        "js": js(js(train, out.mi_single), part.mi_single) - train,
        "kl": kl(kl(train, out.mi_pair), part.mi_pair) - train,
        **moment_bounds(part, out),
    }


def moment_bounds(part: Terms, out: Terms) -> dict[str, Floats]:
    """The bounds on the total gap that hold for any loss with a finite second moment.

    `chi2` is Cauchy-Schwarz at each level. `moment` follows, as chi2_diff <= 2 mi_diff.
    """
    return {
        "chi2": np.sqrt(part.diff_sq * part.chi2_diff) + np.sqrt(out.diff_sq * out.chi2_diff),
        "moment": np.sqrt(2 * part.diff_sq * part.mi_diff) + np.sqrt(2 * out.diff_sq * out.mi_diff),
    }


def holdout(unseen: ArrayLike, clients: int, failure: float) -> Floats:
    """A limit on one model's risk on new clients, which holds with probability 1 - failure.

    It is Chernoff's bound on the mean loss `unseen`, in [0, 1], of that many independent clients.

    >>> float(holdout(0.1, clients=50, failure=0.05).round(3))
    0.234
    """
    return _largest(_bernoulli_kl, unseen, np.log(1 / failure) / clients, 1.0)


def _psi(a: Floats, b: Floats) -> Floats:
    return rel_entr(a, (a + b) / 2) + rel_entr(b, (a + b) / 2)


def _bernoulli_kl(a: Floats, b: Floats) -> Floats:
    return rel_entr(a, b) + rel_entr(1 - a, 1 - b)


def _largest(
    divergence: Callable[[Floats, Floats], Floats], a: ArrayLike, budget: ArrayLike, top: ArrayLike
) -> Floats:
    """The largest b in [a, top] with divergence(a, b) <= budget, by bisection from above."""
    start, allowed, high = np.broadcast_arrays(np.asarray(a, dtype=float), budget, top)
    low = start
    for _ in range(56):
        middle = (low + high) / 2
        within = divergence(start, middle) <= allowed
        low, high = np.where(within, middle, low), np.where(within, high, middle)
    return np.where(allowed > 0, high, start)[()]
