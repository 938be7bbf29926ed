"""Intervals by the jackknife over draws, the only units that are independent of each other."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import ratio

CONFIDENCE = 0.95
_DRAWS_FOR_SKEW = 8
# Multiples of the jackknife's estimate of a bias that falls as 1 / sqrt(draws). It sees half of
# such a bias, and the rest is for its own noise.
_BIASES = 2.5
Key = TypeVar("Key")


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error and 95% interval. Each is None where it is undefined."""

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
        freedom: float = np.inf,
        hidden: tuple[float, float] = (0, 0),
    ) -> Self:
        """From the statistic with each draw left out in turn.

        It is Student's interval, lengthened on the side of the longer tail by the Cornish-Fisher
        term for skew. Moving the other end too loses coverage: few draws measure skew badly.

        Draws that lack the rare, bad one show too little skew as well as too little spread. So
        the lower and the upper side allow for `hidden` more than is measured at up to 8 draws, and
        for less in proportion at more.

        If chance has `inflated` the statistic, as at zero gap, the lower end allows for that bias.
        Where only a few draws inform the statistic, `freedom` caps Student's degrees of freedom.
        """
        replicates = np.asarray(without_each, dtype=float)
        draws, value = len(replicates), float(value)
        if np.isnan(value):
            return cls()
        if draws < 2 or np.isnan(replicates).any():
            return cls(value)
        se = float(np.sqrt((draws - 1) * replicates.var()))
        t = float(stdtrit(draws - 1, (1 + CONFIDENCE) / 2))
        # A draw that raises the statistic lowers it when left out, hence the sign.
        skew, share = skewness(-replicates), min(_DRAWS_FOR_SKEW / draws, 1)
        down, up = max(-skew, 0) + share * hidden[0], max(skew, 0) + share * hidden[1]
        step = skew_step(t, draws)
        t = float(stdtrit(min(draws - 1, freedom), (1 + CONFIDENCE) / 2))
        bias = _BIASES * (draws - 1) * max(float(replicates.mean()) - value, 0.0) * inflated
        return cls(value, se, value - bias - se * (t + step * down), value + se * (t + step * up))

    @classmethod
    def from_replicates(cls, values: Floats, **options: Any) -> Self:
        """From the statistic on all the draws, followed by that without each."""
        return cls.from_jackknife(values[0], values[1:], **options) if len(values) else cls()

    @property
    def excludes_zero(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


def longer_side(estimate: Estimate) -> float | None:
    """How far the interval reaches from the value, if there is one."""
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    return max(estimate.high - estimate.value, estimate.value - estimate.low)


def jackknife(
    statistics: Callable[..., Mapping[Key, Floats]], *sums: ArrayLike, **options: Any
) -> dict[Key, Estimate]:
    """Estimate statistics of sums over draws, in time linear in the draws.

    Each of `sums` has one row for each draw. `statistics` gets a stack of totals for each, and
    returns one value for each row of the stack. The `options` are `Estimate.from_jackknife`'s.

    >>> ratio = jackknife(lambda x, n: {"mean": x / n}, [2.0, 6.0], [2, 2])["mean"]
    >>> ratio.value, ratio.se
    (2.0, 1.0)
    """
    found = statistics(*map(leave_each_out, sums))
    return {name: Estimate.from_replicates(each, **options) for name, each in found.items()}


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
    sums = (leave_each_out(sum_by_draw(own, draw)) for own in (np.where(known, values, 0), known))
    return ratio(*sums)


def mean(values: ArrayLike, draw: ArrayLike | None = None) -> Estimate:
    """The mean of one value for each run. Without `draw`, each run is a draw of its own.

    >>> mean([1.0, 3.0, 5.0, 7.0], draw=[0, 0, 1, 1]).se
    2.0
    """
    labels = np.arange(np.size(values)) if draw is None else draw
    return Estimate.from_replicates(mean_replicates(values, labels))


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
    share = mean(100 * below.sum(axis=1) / known.sum(axis=1))
    if share.se is None:
        return Estimate(value)
    t = float(stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2))
    ends = np.clip([rank - t * share.se, rank + t * share.se], 0, 100)
    low, high = np.percentile(values[known], ends).tolist()
    return Estimate(value, (high - low) / (2 * t), low, high)


def satterthwaite(variances: Floats, freedom: Floats) -> float:
    """The degrees of freedom of a sum of variances, each measured with its own.

    >>> satterthwaite(np.array([1.0, 1.0]), freedom=np.array([3, 3]))
    6.0
    """
    return float(1 / ((variances / variances.sum()) ** 2 / freedom).sum())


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
