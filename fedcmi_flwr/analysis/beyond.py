"""Intervals beyond a pool, whose clients are taken as a random sample of a wider population.

Each function gets one value for each client, or NaN where it has none.
"""

from dataclasses import dataclass

import numpy as np

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import ENDLESS, Ends, Estimate, skew_step, skewness, student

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
