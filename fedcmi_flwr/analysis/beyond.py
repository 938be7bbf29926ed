"""Intervals beyond a pool, whose clients are taken as a random sample of a wider population.

Each function gets one value for each client, or NaN where it has none.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import CONFIDENCE, Estimate, skew_step, skewness

Ends = tuple[float, float]
ENDLESS = (-np.inf, np.inf)
# A pool that lacks the rare, hard clients also shows too little skew. Chosen by simulation.
HIDDEN_SKEW = 0.5


@dataclass(frozen=True)
class Range:
    """Where one new client's measured value lies, 19 times in 20."""

    low: float | None = None
    high: float | None = None


def mean(
    values: Floats, ends: Ends = ENDLESS, *, noise: float = 0.0, hidden_skew: float = HIDDEN_SKEW
) -> Estimate:
    """The wider population's mean: Student's interval, lengthened for skew by Cornish and Fisher.

    `noise` is the standard error from the draws, which all the clients share. Each side allows for
    `hidden_skew` more than the clients show.

    >>> mean(np.array([0.25, 0.75, np.nan])).se
    0.25
    """
    known = values[~np.isnan(values)]
    if len(known) < 2:
        return Estimate(*known.tolist())
    count, value, skew = len(known), float(known.mean()), skewness(known)
    se, t = float(np.hypot(known.std(ddof=1) / count**0.5, noise)), _student(count)
    step = skew_step(t, count)
    down, up = (se * (t + step * (max(own, 0) + hidden_skew)) for own in (-skew, skew))
    return Estimate(value, se, *_cut(value - down, value + up, known, ends))


def new_client(values: Floats, ends: Ends = ENDLESS) -> Range:
    """Student's prediction interval."""
    known = values[~np.isnan(values)]
    if len(known) < 2:
        return Range()
    reach = _student(len(known)) * known.std(ddof=1) * (1 + 1 / len(known)) ** 0.5
    return Range(*_cut(known.mean() - reach, known.mean() + reach, known, ends))


def _student(count: int) -> float:
    return float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))


def _cut(low: float, high: float, known: Floats, ends: Ends) -> Ends:
    """Keep within the loss's range, unless the values show that it was declared wrongly."""
    least, most = (ends[0] <= known.min()), (known.max() <= ends[1])
    return float(max(low, ends[0]) if least else low), float(min(high, ends[1]) if most else high)
