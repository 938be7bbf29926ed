"""Whether a two-class model's probabilities are right: O:E, the slope, and rates in bins.

O:E and the slope are statistics of a group of records, such as a site's in one role. Each is
given as one pseudo-value a record: the group's statistic, plus the record's influence on it. Their
mean is the statistic and their spread gives its variance, so from there on they are like a loss.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtri

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import ratio

Array = NDArray[Any]

LEAST_OF_A_CLASS = 10  # records that a site needs of each class, to be judged
NEWTON_STEPS = 30
EDGES = expit(np.arange(-8, 8.1, 0.25))  # of the bins, the same at every site


def observed_over_expected(log_odds: Floats, y: Array, group: Array) -> Floats:
    """Return pseudo-values of sum y / sum p. On the log scale its variance is (1 - O/n) / O.

    >>> observed_over_expected(np.zeros(4), np.array([1, 1, 1, 0]), np.zeros(4, int)).tolist()
    [2.0, 2.0, 2.0, 0.0]
    """
    expected = ratio(np.bincount(group, expit(log_odds)), np.bincount(group))
    return ratio(y * 1.0, expected[group])


def calibration_slope(log_odds: Floats, y: Array, group: Array) -> Floats:
    """Return pseudo-values of the coefficient of the log-odds in a logistic regression of y.

    They are NaN where the fit has no answer, as when the predictions separate the classes.
    """

    def total(values: Floats) -> Floats:
        return np.bincount(group, values).astype(float)

    sizes = np.bincount(group)
    x = log_odds - (total(log_odds) / sizes)[group]
    intercept, slope = logit(total(y) / sizes), np.zeros(len(sizes))
    with np.errstate(all="ignore"):
        for _ in range(NEWTON_STEPS):
            p = expit(intercept[group] + slope[group] * x)
            weight = p * (1 - p)
            centre = total(weight * x) / total(weight)
            centred = x - centre[group]
            influence = (y - p) * centred / total(weight * centred**2)[group]
            step = total(influence)
            intercept += total(y - p) / total(weight) - step * centre
            slope += step
            if not (np.abs(step) > 1e-7).any():
                break
        return np.where(np.abs(step) <= 1e-7, slope, np.nan)[group] + sizes[group] * influence


def binned(p: Floats, y: Array, repeats: float, least: int = 0) -> Floats:
    """Return [bin, 3]: the count, the sum of p and the sum of y, between `EDGES`.

    Args:
        repeats: How many models have predicted each record.
        least: Neighbouring bins are merged until each has so many records of each class.
    """
    place = np.searchsorted(EDGES, p)
    sums = [np.bincount(place, terms, len(EDGES) + 1) for terms in (None, p, y)]
    bins = np.column_stack(sums) / repeats
    if least <= 1:
        return bins
    kept = np.zeros_like(bins)
    for row in merged(bins, lambda row: min(row[2], row[0] - row[2]) >= least):
        kept[np.searchsorted(EDGES, row[1] / row[0])] += row
    return kept


def merged(bins: Floats, is_enough: Callable[[Floats], bool]) -> Floats:
    """Merge bins, from the lowest on, until each is enough. What is left joins the last.

    >>> merged(np.array([[1.0], [2.0], [3.0], [1.0]]), lambda row: row[0] >= 3).tolist()
    [[3.0], [4.0]]
    """
    rows, row = [], np.zeros(bins.shape[1])
    for sums in bins:
        if is_enough(row := row + sums):
            rows.append(row)
            row = np.zeros_like(row)
    if rows:
        rows[-1] += row
    return np.reshape(rows, (-1, len(row)))


def curve(bins: Floats, groups: int) -> Floats:
    """Return [4, group]: the mean prediction, and the observed rate with Wilson's 95% interval."""
    least = 0.9 * bins[:, 0].sum() / groups
    count, predicted, observed = merged(bins, lambda row: row[0] >= max(least, 1e-9)).T
    rate, z2 = observed / count, ndtri(0.975) ** 2 / count
    centre, side = rate + z2 / 2, np.sqrt(z2 * (rate * (1 - rate)).clip(0) + z2**2 / 4)
    return np.array(
        [predicted / count, rate, (centre - side) / (1 + z2), (centre + side) / (1 + z2)]
    )
