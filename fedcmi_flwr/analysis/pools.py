"""Risks and percentiles where every run holds all the clients of one pool, at their own sizes.

`total` and `count` are [run, client, 3, stratum]: a client's tally as each of `RISKS`.
Each client's mean over the runs comes first, and only then are clients weighted. Weighting
within a run is biased: a lone unseen client has weight 1 whatever its size.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import leave_each_out, satterthwaite, sum_by_draw
from fedcmi_flwr.analysis.metrics import of_tally, ratio


def over_runs(total: Floats, count: Floats, unit: ArrayLike) -> Floats:
    """Each client's means [1 + unit, client, 3] over all the runs, then without each unit.

    If no client had both roles, the runs cannot show how far the clients' own difficulty is from
    cancelling, so there is only the first row, and no interval.
    """
    stack = of_tally(*(leave_each_out(sum_by_draw(sums, unit)) for sums in (total, count)))
    return stack if had_both(stack[0]).any() or np.isnan(stack[0, :, 2]).all() else stack[:1]


def had_both(means: Floats) -> NDArray[np.bool_]:
    """Which clients of means[..., client, 3] have both taken part and been unseen."""
    return ~np.isnan(means[..., 2] - means[..., 1])


def risks(
    total: Floats, count: Floats, unit: ArrayLike, weight: Floats, ends: tuple[float, float]
) -> Risks:
    """The pool's risks, given each client's weight and the `ends` that no risk may pass.

    A gap is the weighted mean of the clients' own gaps. A client that never had one role counts
    there with its loss in the other, moved by that gap. So each risk is of the whole pool, and the
    gaps are their differences. If no client had both roles, there is no participation gap.

    >>> total, count = np.array([[1, 1, 2, 2, 2, 0], [4, 4, 4, 4, 4, 0]]).reshape(2, 1, 2, 3, 1)
    >>> risks(total, count, [0], weight=np.array([1, 3]), ends=(0, 1)).replicates.tolist()
    [[0.4375, 0.4375, 0.6875]]
    """
    stack = over_runs(total, count, unit)
    train, val, unseen = np.moveaxis(stack, -1, 0)
    part = average(unseen - val, weight)
    part = np.where(np.isnan(part), average(unseen, weight) - average(val, weight), part)
    middle = average(np.where(np.isnan(val), unseen - part[:, None], val), weight)
    replicates = np.column_stack([middle - average(val - train, weight), middle, middle + part])
    replicates = replicates.clip(*ends)
    for_gaps = None if had_both(stack[0]).any() else replicates * [1, 1, np.nan]
    return Risks(replicates, _freedom(count.max(axis=-1) > 0, unit, weight), centred=for_gaps)


def rare_set(unseen: Floats, weight: Floats) -> float:
    """Return what a set of unseen clients that no run had may add to the unseen risk.

    A client may do far worse when one that is like it is unseen too. So this is the most that the
    risk moves if, in one more run, some client does as badly as any did. `unseen` is the loss
    [run, client], with NaN where the client took part.
    """
    counts = (~np.isnan(unseen)).sum(axis=0)
    if counts.sum() <= len(unseen):  # one at a time
        return 0.0
    rise = np.nanmax(unseen) - average(unseen.T, 1)
    return float(np.nanmax(weight / weight.sum() * rise / (counts + 1)))


def _freedom(had: NDArray[np.bool_], unit: ArrayLike, weight: Floats) -> Floats:
    """Each risk's degrees of freedom. One large client that was unseen thrice leaves about two."""
    counts = (sum_by_draw(had, unit) > 0).sum(axis=0).T
    roles = ((weight[n > 0] ** 2 / n[n > 0], np.maximum(n[n > 0] - 1, 1)) for n in counts)
    return np.array([satterthwaite(*role) if len(role[0]) else np.inf for role in roles])


def percentiles(means: Floats, ranks: Sequence[float]) -> Floats:
    """Return percentiles [rank, 3] of means [client, 3], of the same clients in each role."""
    both = had_both(means)
    return across(means[both] if both.any() else means, ranks)


def across(means: Floats, ranks: Sequence[float]) -> Floats:
    """Return percentiles [rank, 3] of means [client, 3], or NaN for a role that no client has."""
    roles = (role[~np.isnan(role)] for role in means.T)
    return np.array([np.percentile(role if len(role) else [np.nan], ranks) for role in roles]).T


def average(values: Floats, weight: ArrayLike) -> Floats:
    """The weighted mean along the last axis, of the values that are not NaN."""
    weights = np.where(np.isnan(values), 0, weight)
    return ratio(np.nansum(values * weights, axis=-1), weights.sum(axis=-1))
