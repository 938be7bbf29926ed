"""The likelihood-ratio attack (LiRA; Carlini et al. 2022), with the other runs as shadow models.

Arrays are [run, cell], where a cell is a record or a client. `inside` marks the runs that trained
on a cell, and `outside` those that could have and did not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import beta

from fedcmi_flwr.analysis.attack import JACKKNIFE_GROUPS, Mask
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import CONFIDENCE, Estimate, Estimates

RATES = (0.1, 0.01, 0.001)  # of false positives
ROC_RATES = np.geomspace(1e-5, 1, 51)
LEAST_LOSS = 1e-8  # below this, a cross-entropy in float32 is mostly rounding
PRIOR_RUNS = 4  # how many runs the variance of all cells counts for, beside a cell's own


def confidence(loss: Floats) -> Floats:
    """Return a score that training raises: of a cross-entropy, the true class's logit.

    >>> confidence(-np.log([0.5, 0.9])).round(3).tolist()
    [0.0, 2.197]
    """
    if loss.min() < 0:
        return -loss
    loss = np.maximum(loss, LEAST_LOSS)
    return -loss - np.log(-np.expm1(-loss))


@dataclass(frozen=True)
class Shadows:
    """Each cell's count, sum and sum of squares of the score, as [outside or inside, row, cell]."""

    count: Floats
    total: Floats
    squares: Floats

    @classmethod
    def of(cls, score: Floats, inside: Mask, outside: Mask, *, leave_out: bool) -> Self:
        """Sum over all the runs or, with `leave_out`, for each run over the others."""
        roles = np.stack([outside, inside]).astype(float)
        terms = roles, roles * score, roles * score**2
        return cls(
            *(term.sum(axis=1, keepdims=True) - (term if leave_out else 0) for term in terms)
        )

    def log_ratio(self, score: Floats) -> Floats:
        """Return the log-likelihood ratio of inside to outside, under two normal distributions.

        Few runs estimate a cell's shift and variance badly, so both shrink towards all cells'.
        """
        counts, seen = np.maximum(self.count, 1), self.count.sum(axis=0)
        means, has_both = self.total / counts, self.count.min(axis=0) > 0
        residuals = np.maximum(self.squares - self.total * means, 0).sum(axis=0)
        dof = (counts - 1).sum(axis=0)
        usual_variance = _mean(residuals / np.maximum(dof, 1), dof) + 1e-12
        variance = (residuals + PRIOR_RUNS * usual_variance) / (dof + PRIOR_RUNS)

        shift, noise = means[1] - means[0], variance * (1 / counts).sum(axis=0)
        usual_shift = _mean(shift, has_both)
        spread = np.maximum(_mean((shift - usual_shift) ** 2 - noise, has_both), 0)
        shift = usual_shift + has_both * spread / (spread + noise) * (shift - usual_shift)

        excess_inside = self.count[1] - seen / 2
        midpoint = (self.total.sum(axis=0) - shift * excess_inside) / np.maximum(seen, 1)
        return np.where(seen > 0, shift * (score - midpoint) / variance * seen / (seen + 1), 0)


@dataclass(frozen=True)
class Roc:
    """True-positive rates, pooled over some cells and all the runs."""

    rates: Estimates  # at each of `RATES`, by its text
    curve: dict[str, list[float]]  # "false_positive" and "true_positive"


def likelihood_ratio(
    score: Floats, inside: Mask, outside: Mask, subsets: Sequence[Mask]
) -> list[Roc]:
    """Attack each run by the others, and return the ROC within each subset of the cells."""
    ratios = Shadows.of(score, inside, outside, leave_out=True).log_ratio(score)
    groups = min(len(score), JACKKNIFE_GROUPS)
    without_each = [(np.arange(len(score)) % groups != group)[:, None] for group in range(groups)]

    def roc(cells: Mask) -> Roc:
        some, ins, outs = ratios[:, cells], inside[:, cells], outside[:, cells]
        whole, *parts = (
            _Scored(np.sort(some[ins & kept]), np.sort(some[outs & kept]))
            for kept in (True, *without_each)
        )
        replicates = np.array([part.true_positives(np.array(RATES)) for part in parts]).T
        rates = zip(map(str, RATES), map(whole.estimate, RATES, replicates), strict=True)
        return Roc(dict(rates), whole.curve())

    return list(map(roc, subsets))


@dataclass(frozen=True)
class _Scored:
    """The sorted log-ratios of members and of non-members."""

    members: Floats
    others: Floats

    def true_positives(self, rates: Floats) -> Floats:
        """Return the ROC at these false-positive rates. Ties are accused in part."""
        if not (len(self.members) and len(self.others)):
            return np.full(len(rates), np.nan)
        below, through = (np.searchsorted(self.others, self.members, s) for s in ("left", "right"))
        above, places = len(self.others) - through, len(self.others) + 1
        shares = ((rate * places - above) / (through - below + 1) for rate in rates)
        return np.array([share.clip(0, 1).mean() for share in shares])

    def curve(self) -> dict[str, list[float]]:
        rates = ROC_RATES[len(self.others) * ROC_RATES >= 1]
        return {
            "false_positive": rates.tolist(),
            "true_positive": self.true_positives(rates).tolist(),
        }

    def estimate(self, rate: float, replicates: Floats) -> Estimate:
        """Return one rate, which is undefined where under one false positive is expected.

        The jackknife sees a run as a target. It is also a shadow of the others, which doubles the
        variance where nothing leaks. And the jackknife fails on a threshold that few non-members
        pass. So the interval is at least what independent counts would give: of those above the
        threshold, and of those caught.
        """
        if rate * len(self.others) < 1 or not len(self.members):
            return Estimate()
        value, *moved = self.true_positives(np.r_[rate, _binomial_ends(rate, len(self.others))])
        caught = _binomial_ends(value, len(self.members))
        least = np.hypot(np.array(moved) - value, caught - value)
        estimate = Estimate.from_jackknife(value, replicates)
        return estimate.resized(lambda sides: np.maximum(2**0.5 * sides, least)).cut((0, 1))


def _binomial_ends(share: float, count: int) -> Floats:
    """Return Jeffreys' interval for a share of `count`."""
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    return beta.ppf(tails, share * count + 0.5, (1 - share) * count + 0.5)


def _mean(values: Floats, weights: Floats | Mask) -> Floats:
    """Return each row's weighted mean over the cells, or 0."""
    total = (values * weights).sum(axis=-1, keepdims=True)
    return total / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
