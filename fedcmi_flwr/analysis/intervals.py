"""Intervals by the jackknife over draws, the only units that are independent of each other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from fedcmi_flwr.analysis.information import Floats

CONFIDENCE = 0.95
Ends = tuple[float, float]
ENDLESS = (-np.inf, np.inf)
# An event that none of N records shows may still have a probability of this much over N.
UNSEEN_EVENTS = float(-np.log((1 - CONFIDENCE) / 2))
_DRAWS_FOR_SKEW = 8
# Multiples of the jackknife's estimate of a bias that falls as 1 / sqrt(draws). It sees half of
# such a bias, and the rest is for its own noise.
_BIASES = 2.5


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error and 95% interval. Each is None where it is undefined.

    The ends are also None where no interval is known to hold. Do not make one from `se` then.
    """

    value: float | None = None
    se: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_jackknife(
        cls,
        value: float,
        without_each: ArrayLike,
        *,
        inflated: bool = False,
        dof: float = np.inf,
        hidden: tuple[float, float] = (0, 0),
    ) -> Self:
        """From the statistic with each draw left out in turn.

        It is Student's interval, lengthened on the side of the longer tail by the Cornish-Fisher
        term for skew. Moving the other end too loses coverage: few draws measure skew badly.

        Draws that lack the rare, bad one show too little skew as well as too little spread. So
        the lower and the upper side allow for `hidden` more than is measured at up to 8 draws, and
        for less in proportion at more.

        If chance has `inflated` the statistic, as at zero gap, the lower end allows for that bias.
        Where only a few draws inform the statistic, `dof` caps Student's degrees of freedom.
        """
        replicates = np.asarray(without_each, dtype=float)
        draws, value = len(replicates), float(value)
        if np.isnan(value):
            return cls()
        if draws < 2 or np.isnan(replicates).any():
            return cls(value)
        se = float(np.sqrt((draws - 1) * replicates.var()))
        # A draw that raises the statistic lowers it when left out, hence the sign.
        skew, share = skewness(-replicates), min(_DRAWS_FOR_SKEW / draws, 1)
        down, up = max(-skew, 0) + share * hidden[0], max(skew, 0) + share * hidden[1]
        step = skew_step(student(draws - 1), draws)
        t = student(min(draws - 1, dof))
        bias = _BIASES * (draws - 1) * max(float(replicates.mean()) - value, 0.0) * inflated
        return cls(value, se, value - bias - se * (t + step * down), value + se * (t + step * up))

    @classmethod
    def from_replicates(cls, values: Floats, **options: Any) -> Self:
        """From the statistic on all the draws, followed by that without each."""
        return cls.from_jackknife(values[0], values[1:], **options) if len(values) else cls()

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high

    def resized(self, resize: Callable[[Floats], Floats]) -> Self:
        """Return the estimate with `resize` applied to the lengths of its lower and upper side."""
        if self.value is None or self.low is None or self.high is None:
            return self
        down, up = resize(np.array([self.value - self.low, self.high - self.value])).tolist()
        return replace(self, low=self.value - down, high=self.value + up)

    def cut(self, ends: Ends) -> Self:
        """Return the estimate with its interval cut to the quantity's range.

        >>> Estimate(0.1, 0.1, -0.1, 0.3).cut((0, 1)).low
        0.0
        """
        if self.value is None or self.low is None or self.high is None:
            return self
        # Rounding can put the value itself just outside the range.
        low, high = min(ends[0], self.value), max(ends[1], self.value)
        return replace(self, low=float(max(self.low, low)), high=float(min(self.high, high)))

    def without_interval(self) -> Self:
        return replace(self, low=None, high=None)


Estimates = dict[str, Estimate]


def student(dof: float, claims: int = 1) -> float:
    """Return Student's two-sided quantile, by Bonferroni's rule if there are several claims."""
    return float(stdtrit(dof, 1 - (1 - CONFIDENCE) / 2 / claims))


def best_of(estimate: Estimate, *, settings: int, dof: float, sign: int = 1) -> Estimate:
    """Lengthen the worse side of a risk that was picked as the best of several.

    Args:
        estimate: The risk of the setting that measured best.
        settings: How many settings it was picked from.
        dof: The degrees of freedom of its interval.
        sign: -1 where higher is better.

    >>> round(best_of(Estimate(0.0, 0.5, -1.0, 1.0), settings=8, dof=15).high, 2)
    1.61
    """
    # Where runs are skewed, the setting that measured best also showed too little spread. So
    # Bonferroni's factor is taken at half the degrees of freedom, as chosen by simulation.
    halved = max(dof / 2, 1)
    factor = student(halved, settings) / student(halved)
    return estimate.resized(lambda sides: sides * np.array([1, factor])[::sign])


def of_difference(ends: Ends) -> Ends:
    """Return the range of the difference between two quantities that each lie within `ends`."""
    return ends[0] - ends[1], ends[1] - ends[0]


def half_width(estimate: Estimate) -> float | None:
    """Return the length of the interval's longer side, or None if there is no interval."""
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    return max(estimate.high - estimate.value, estimate.value - estimate.low)


def ratio(total: NDArray[Any], count: NDArray[Any]) -> Floats:
    """Return the quotient, or NaN where there is nothing to count."""
    return np.divide(total, count, out=np.full(total.shape, np.nan), where=count > 0)


def leave_each_out(by_draw: ArrayLike) -> Floats:
    """The total of the rows, followed by the total without each, if there are several."""
    rows = np.asarray(by_draw, dtype=float)
    total = rows.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - rows]) if len(rows) > 1 else total[: len(rows)]


def sum_by_draw(values: ArrayLike, draw: ArrayLike) -> Floats:
    """Add up the rows of `values`, one for each run, that share a draw."""
    by_run = np.asarray(values, dtype=float)
    labels, index = np.unique(draw, return_inverse=True)
    sums = np.zeros((len(labels), *by_run.shape[1:]))
    np.add.at(sums, index, by_run)
    return sums


def mean_replicates(values: ArrayLike, draw: ArrayLike) -> Floats:
    """The mean of one row for each run, followed by the mean without each draw. NaN is skipped."""
    known = ~np.isnan(values)
    total, count = sum_by_draw(np.where(known, values, 0), draw), sum_by_draw(known, draw)
    return ratio(leave_each_out(total), leave_each_out(count))


def percentile(values: Floats, rank: float) -> Estimate:
    """A percentile of all of values[draw, i], leaving out NaN.

    The jackknife fails on a percentile. So this is Woodruff's interval: that of the share of the
    values below it, read back through the percentiles.
    """
    known = ~np.isnan(values)
    if not known.any():
        return Estimate()
    values, known = values[known.any(axis=1)], known[known.any(axis=1)]
    value = float(np.percentile(values[known], rank))
    below = (values < value) + (values == value) / 2
    shares = 100 * below.sum(axis=1) / known.sum(axis=1)
    share = Estimate.from_replicates(mean_replicates(shares, range(len(shares))))
    if share.se is None:
        return Estimate(value)
    t = student(len(values) - 1)
    ends = np.clip([rank - t * share.se, rank + t * share.se], 0, 100)
    low, high = np.percentile(values[known], ends).tolist()
    return Estimate(value, (high - low) / (2 * t), low, high)


def satterthwaite(variances: Floats, dof: Floats) -> float:
    """The degrees of freedom of a sum of variances, each measured with its own.

    >>> satterthwaite(np.array([1.0, 1.0]), dof=np.array([3, 3]))
    6.0
    """
    return float(1 / ((variances / variances.sum()) ** 2 / dof).sum())


def draws_needed(estimate: Estimate, draws: int, *, most: int = 5000) -> int | None:
    """The draws at which an effect of the measured size is told from zero four times in five.

    It is None if that takes more than `most`, or if there is no standard error to go by.

    >>> draws_needed(Estimate(value=0.01, se=0.01), draws=16)
    128
    """
    if not estimate.value or estimate.se is None:
        return None
    counts = np.arange(draws + 1, most + 1)
    quantiles = stdtrit(counts - 1, (1 + CONFIDENCE) / 2) + stdtrit(counts - 1, 0.8)
    enough = counts[quantiles * estimate.se * np.sqrt(draws / counts) <= abs(estimate.value)]
    return int(enough[0]) if len(enough) else None


def skew_step(t: float, count: int) -> float:
    """The standard errors by which a skewness of 1 moves Student's quantile (Cornish-Fisher)."""
    return float(min((2 * t**2 + 1) / (6 * count**0.5), t))  # the expansion fails for two values


def skewness(values: Floats) -> float:
    """The adjusted sample skewness, or 0 where the values cannot show it."""
    count, spread = len(values), values.std()
    if count < _DRAWS_FOR_SKEW or not spread > 0:
        return 0.0
    third_moment = (((values - values.mean()) / spread) ** 3).mean()
    return float(third_moment * np.sqrt(count * (count - 1)) / (count - 2))
