"""Risks and percentiles where every run holds all the clients of one pool, at their own sizes.

`means` is [run, client, 3]: a client's mean loss as each of `RISKS`, or NaN where it had another
role. Each client's mean over the runs comes first, and only then are clients weighted. Weighting
within a run is biased: a lone unseen client has weight 1 whatever its size.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import leave_each_out, satterthwaite, sum_by_draw


def over_runs(means: Floats, unit: ArrayLike) -> Floats:
    """Each client's means [1 + unit, client, 3] over all the runs, then without each unit.

    If no client had both roles, the runs cannot show how far the clients' own difficulty is from
    cancelling, so there is only the first row, and no interval.
    """
    had = ~np.isnan(means)
    sums = leave_each_out(sum_by_draw(np.where(had, means, 0), unit))
    stack = _ratio(sums, leave_each_out(sum_by_draw(had, unit)))
    return stack if had_both(stack[0]).any() else stack[:1]


def had_both(means: Floats) -> NDArray[np.bool_]:
    """Which clients of means[..., client, 3] have both taken part and been unseen."""
    return ~np.isnan(means[..., 2] - means[..., 1])


def risks(
    means: Floats, unit: ArrayLike, weight: Floats, low: float | None, high: float | None
) -> Risks:
    """The pool's risks, given each client's weight and the loss's range.

    A gap is the weighted mean of the clients' own gaps. A client that never had one role counts
    there with its loss in the other, moved by that gap. So each risk is of the whole pool, and the
    gaps are their differences.

    >>> means = np.array([[[0.25, 0.25, 0.5], [0.5, 0.5, np.nan]]])
    >>> risks(means, [0], weight=np.array([1, 3]), low=0, high=1).replicates.tolist()
    [[0.4375, 0.4375, 0.6875]]
    """
    stack = over_runs(means, unit)
    train, val, unseen = np.moveaxis(stack, -1, 0)
    part = average(unseen - val, weight)
    part = np.where(np.isnan(part), average(unseen, weight) - average(val, weight), part)
    middle = average(np.where(np.isnan(val), unseen - part[:, None], val), weight)
    found = np.column_stack([middle - average(val - train, weight), middle, middle + part])
    # A gap measured on a few clients could otherwise move a risk out of the loss's range.
    least = -np.inf if low is None else min(low, float(np.nanmin(stack)))
    most = np.inf if high is None else max(high, float(np.nanmax(stack)))
    return Risks(found.clip(least, most), _freedom(means, unit, weight))


def _freedom(means: Floats, unit: ArrayLike, weight: Floats) -> Floats:
    """Each risk's degrees of freedom. One large client that was unseen thrice leaves about two."""
    counts = (sum_by_draw(~np.isnan(means), unit) > 0).sum(axis=0).T
    roles = ((weight[n > 0] ** 2 / n[n > 0], np.maximum(n[n > 0] - 1, 1)) for n in counts)
    return np.array([satterthwaite(*role) for role in roles])


def percentiles(stack: Floats, ranks: Sequence[float]) -> Floats:
    """Percentiles [row, rank, 3] of the means of `over_runs`, of the same clients in each role."""
    rows = zip(stack, had_both(stack), strict=True)
    return np.array([np.nanpercentile(m[both] if both.any() else m, ranks, 0) for m, both in rows])


def average(values: Floats, weight: ArrayLike) -> Floats:
    """The weighted mean along the last axis, of the values that are not NaN."""
    weights = np.where(np.isnan(values), 0, weight)
    return _ratio(np.nansum(values * weights, axis=-1), weights.sum(axis=-1))


def _ratio(total: Floats, count: Floats) -> Floats:
    return np.divide(total, count, out=np.full(total.shape, np.nan), where=count > 0)
