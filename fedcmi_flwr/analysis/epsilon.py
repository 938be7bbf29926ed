"""A lower limit on epsilon, from guessing the design's coins (Steinke, Nasr and Jagielski 2023).

Each coin chooses one of two neighbouring cells to train on. So epsilon is for replacing a cell.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from fedcmi_flwr.analysis.attack import Mask
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import CONFIDENCE
from fedcmi_flwr.analysis.likelihood_ratio import Shadows

SHARES = (0.01, 0.1, 1.0)  # of the coins, the surest that are guessed. Bonferroni's rule applies


def lower_epsilon(score: Floats, inside: Mask, outside: Mask, delta: float) -> float:
    """Fit the attack on the first half of score[run, cell], and guess the second half's coins."""
    half = len(score) // 2
    shadows = Shadows.of(score[:half], inside[:half], outside[:half], leave_out=False)
    ratios, trained = shadows.log_ratio(score[half:]).reshape(-1, 2), inside[half:].reshape(-1, 2)
    was_tossed = trained.any(axis=1)  # not for the records of a client that took no part
    margin = (ratios[:, 1] - ratios[:, 0])[was_tossed]
    is_right = (margin > 0) == trained[was_tossed, 1]
    right = is_right[np.argsort(-np.abs(margin), kind="stable")].cumsum()
    counts = (int(np.ceil(share * len(right))) for share in SHARES)
    level = (1 - CONFIDENCE) / len(SHARES)
    return max(limit_from_guesses(right[n - 1], n, len(right), delta, level) for n in counts)


def limit_from_guesses(right: int, guesses: int, coins: int, delta: float, level: float) -> float:
    """Return the largest epsilon that so many right guesses reject at `level`, or 0.

    >>> round(limit_from_guesses(75, 100, coins=100, delta=0, level=0.05), 3)
    0.702
    """

    def excess(epsilon: float) -> float:
        accuracy, fewer = expit(epsilon), np.arange(1, right + 1)
        # What delta may add: the largest mean probability of the counts just below `right`.
        density = (binom.pmf(right - fewer, guesses, accuracy).cumsum() / fewer).max(initial=0)
        return float(binom.sf(right - 1, guesses, accuracy) + 2 * coins * delta * density - level)

    return float(brentq(excess, 0, 30, xtol=1e-5)) if excess(0) < 0 else 0.0
