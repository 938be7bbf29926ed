"""Intervals beyond a pool, whose clients are taken as a random sample of a wider population.

Each function gets one value for each client, or NaN where it has none.
"""

from dataclasses import dataclass

import numpy as np

from fedcmi_flwr.analysis.gaps import GAP_SIGNS, RISKS, Risks, contrast
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import (
    ENDLESS,
    Ends,
    Estimate,
    Estimates,
    of_difference,
    skew_step,
    skewness,
    student,
)

# With fewer clients, no interval for the wider population is known to hold.
MIN_CLIENTS = 10
# The range of M values holds a new one with probability (M - 1) / (M + 1), which is then 95%.
MIN_FOR_NEW_CLIENT = 39
# A pool that lacks the rare, hard clients shows too little skew and too little spread. With M
# clients, the better and the worse side are longer by a share of 4 / M and 16 / M. All three
# constants were chosen by simulation.
HIDDEN_SKEW = 0.5
BETTER_SIDE, WORSE_SIDE = 4, 16


@dataclass(frozen=True)
class Range:
    """Where one new client's measured value lies, at least 19 times in 20."""

    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Observed:
    """The range of the clients' values. A new client measures within it with `probability`."""

    low: float
    high: float
    probability: float


@dataclass(frozen=True)
class WiderRisks:
    """The wider population's risks and gaps, or their differences between two points."""

    means: Floats  # [client, role]
    of_pool: Risks  # the same for the pool, which knows their range, sign and noise
    worse: int = 0  # 1 if a hard client is always on the worse side, and 0 if on either

    @property
    def risk(self) -> Estimates:
        pool, risks = self.of_pool, {}
        for name, values in zip(RISKS, self.means.T, strict=True):
            noise = 0 if pool.is_difference else pool.risk[name].se or 0
            risks[name] = self._mean(values, self.worse * pool.sign, noise).cut(pool.ends)
        return risks

    @property
    def gap(self) -> Estimates:
        sign, ends = self.of_pool.sign, of_difference(self.of_pool.ends)
        return {
            name: self._mean(contrast(self.means, sign * np.array(signs)), self.worse).cut(ends)
            for name, signs in GAP_SIGNS.items()
        }

    @property
    def gap_difference(self) -> Estimate:
        values = contrast(self.means, self.of_pool.sign * np.array([1, -2, 1]))
        return self._mean(values, worse=0).cut(of_difference(of_difference(self.of_pool.ends)))

    def _mean(self, values: Floats, worse: int, noise: float = 0.0) -> Estimate:
        """Return `mean`, with room for losses that none of the pool's records has."""
        every_role, sides = np.full(len(RISKS), True), np.array([worse <= 0, worse >= 0], float)
        estimate = mean(values, worse=worse, noise=noise)
        return self.of_pool.unobserved.beyond_pool().lengthen(estimate, every_role, sides)


def mean(values: Floats, ends: Ends = ENDLESS, *, worse: int = 0, noise: float = 0.0) -> Estimate:
    """Estimate the wider population's mean, by Student's interval lengthened for rare clients.

    Args:
        values: One for each client.
        ends: The range of the mean.
        worse: 1 if a hard client has a high value, -1 if a low one, and 0 if it may have either.
        noise: The standard error from the draws, which all the clients share.

    >>> mean(np.array([0.25, 0.75, np.nan]))
    Estimate(value=0.5, se=0.25, low=None, high=None)
    """
    known = values[~np.isnan(values)]
    count = len(known)
    if count < 2:
        return Estimate(*known.tolist())
    value, se = float(known.mean()), float(np.hypot(known.std(ddof=1) / count**0.5, noise))
    if count < MIN_CLIENTS:
        return Estimate(value, se)
    t = student(count - 1)
    skew = np.maximum(skewness(known) * np.array([-1, 1]), 0) + HIDDEN_SKEW
    longer = np.array([BETTER_SIDE, WORSE_SIDE])[::worse] if worse else WORSE_SIDE / 2
    down, up = (se * (t + skew_step(t, count) * skew) * (1 + longer / count)).tolist()
    return Estimate(value, se, value - down, value + up).cut(ends)


def new_client(values: Floats) -> Range:
    """Return a 95% prediction interval from order statistics, which suit any distribution.

    A new client is as likely to take each of the M + 1 places among M others.

    >>> new_client(np.arange(79.0))
    Range(low=1.0, high=77.0)
    """
    ordered = np.sort(values[~np.isnan(values)])
    places = (len(ordered) + 1) // (MIN_FOR_NEW_CLIENT + 1)  # that are left out at each end
    if not places:
        return Range()
    return Range(float(ordered[places - 1]), float(ordered[-places]))


def observed(values: Floats) -> Observed | None:
    """Return the range of the values, or None if there are fewer than two."""
    known = values[~np.isnan(values)]
    if len(known) < 2:
        return None
    return Observed(float(known.min()), float(known.max()), (len(known) - 1) / (len(known) + 1))
