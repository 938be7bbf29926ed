"""Risks and percentiles where every run holds all the clients of one pool, at their own sizes.

`total` and `count` are [run, client, 3, stratum]: a client's tally as each of `RISKS`.
Each client's mean over the runs comes first, and only then are clients weighted. Weighting
within a run is biased: a lone unseen client has weight 1 whatever its size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import leave_each_out, ratio, satterthwaite, sum_by_draw
from fedcmi_flwr.analysis.metrics import of_sums

ROLES = 4  # those of `RISKS`, and the spare records


def had_both(means: Floats) -> NDArray[np.bool_]:
    """Which clients of means[..., client, 3] have both taken part and been unseen."""
    return ~np.isnan(means[..., 2] - means[..., 1])


def risks(total: Floats, count: Floats, unit: ArrayLike, weight: Floats) -> Risks:
    """Return the pool's risks, given each client's weight.

    A risk is the weighted mean of the clients that had that role, and a gap that of the gaps of
    the clients that had both its roles. If none had, the runs cannot show how far the clients' own
    difficulty is from cancelling: there is no participation gap, and no interval.

    >>> total, count = np.array([[1, 1, 2, 2, 2, 0], [4, 4, 4, 4, 4, 0]]).reshape(2, 1, 2, 3, 1)
    >>> pool = risks(total, count, [0], weight=np.array([1, 3]))
    >>> pool.replicates.tolist(), pool.gap["participation"].value
    ([[0.4375, 0.4375, 0.5]], 0.25)
    """
    stack = of_sums(*(leave_each_out(sum_by_draw(sums, unit)) for sums in (total, count)))
    has_gap = had_both(stack[0]).any()
    if not (has_gap or np.isnan(stack[0, :, 2]).all()):
        stack = stack[:1]
    train, val, unseen = roles = np.moveaxis(stack, -1, 0)
    replicates, part = average(roles, weight).T, average(unseen - val, weight)
    if has_gap:  # without one of the units, there may be no client that had both
        part = np.where(np.isnan(part), replicates[:, 2] - replicates[:, 1], part)
    steps = np.column_stack([-average(val - train, weight), np.zeros(len(part)), part])
    dof = _degrees_of_freedom(count.max(axis=-1) > 0, unit, weight)
    return Risks(replicates, dof, for_gaps=replicates[:, [1]] + steps)


def risks_by_class(total: Floats, count: Floats, unit: ArrayLike, weight: Floats) -> Risks:
    """Return the mean over the classes of each one's risks. A client counts by its share of it."""
    counts = count.sum(axis=(0, 2))
    weights = weight[:, None] * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    classes = [
        risks(total[..., [label]], count[..., [label]], unit, weights[:, label])
        for label in np.flatnonzero(counts.any(axis=0))
    ]
    rows = min(len(each.replicates) for each in classes)
    return Risks(
        np.mean([each.replicates[:rows] for each in classes], axis=0),
        np.min([each.dof for each in classes if each.dof is not None], axis=0),
        for_gaps=np.mean([each.gap_replicates[:rows] for each in classes], axis=0),
    )


def effective_records(records: NDArray[Any], weight: Floats) -> Floats:
    """Return how many records, equally weighted, would measure each risk as well as these do."""
    shares = ratio(weight[:, None] * (records > 0), weight @ (records > 0))
    return ratio(np.ones(3), np.nansum(ratio(shares**2, records), axis=0))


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


def _degrees_of_freedom(had: NDArray[np.bool_], unit: ArrayLike, weight: Floats) -> Floats:
    """Each risk's degrees of freedom. One large client that was unseen thrice leaves about two."""
    counts = (sum_by_draw(had, unit) > 0).sum(axis=0).T
    roles = ((weight[n > 0] ** 2 / n[n > 0], np.maximum(n[n > 0] - 1, 1)) for n in counts)
    return np.array([satterthwaite(*role) if len(role[0]) else np.inf for role in roles])


def across(means: Floats, ranks: Sequence[float]) -> Floats:
    """Return percentiles [rank, 3] of means [client, 3], or NaN for a role that no client has."""
    roles = (role[~np.isnan(role)] for role in means.T)
    return np.array([np.percentile(role if len(role) else [np.nan], ranks) for role in roles]).T


def average(values: Floats, weight: ArrayLike) -> Floats:
    """The weighted mean along the last axis, of the values that are not NaN."""
    weights = np.where(np.isnan(values), 0, weight)
    return ratio(np.nansum(values * weights, axis=-1), weights.sum(axis=-1))


def sampling_noise(
    losses: Sequence[NDArray[Any]], roles: Callable[[int], NDArray[Any]], client: NDArray[Any]
) -> Floats:
    """Return what to subtract from each total [run, client, role] to centre the gaps.

    A record's hardness is its loss less its client's mean, averaged over the other runs. Those know
    nothing of this run's roles, so the hardness in a role sums to zero on average. It is a control
    variate: its coefficient is 1 for a model that never changes, and 0 where hardness foretells
    nothing, as for the training loss of one that memorises.

    >>> losses, roles = [np.array([0.0, 1.0])] * 2, np.array([[0, 1], [1, 1]])
    >>> sampling_noise(losses, roles.__getitem__, np.zeros(2, int))[0, 0, :2].tolist()
    [-0.0, 0.5]
    """
    sizes = np.bincount(client)

    def within(loss: NDArray[Any]) -> Floats:
        return loss - ratio(np.bincount(client, loss), sizes)[client]

    total, noise = sum(map(within, losses)), np.empty((len(losses), len(sizes), ROLES))
    covariance, variance = np.zeros((2, ROLES))
    for run, loss in enumerate(losses):
        hardness, role = (total - within(loss)) / (len(losses) - 1), roles(run)
        cell = client.astype(np.int64) * ROLES + role
        sums, counts = (np.bincount(cell, terms, noise[run].size) for terms in (hardness, None))
        noise[run], centred = sums.reshape(-1, ROLES), hardness - ratio(sums, counts)[cell]
        covariance += np.bincount(role, centred * loss, ROLES)
        variance += np.bincount(role, centred**2, ROLES)
    return noise * np.nan_to_num(ratio(covariance, variance)).clip(0, 1)
