"""What differential privacy says about the gaps before any training: Lemma 4.2, corrected.

Flipping a bit of U replaces one record, and flipping a bit of V replaces one client's records. A
guarantee for that replacement, over the whole training, limits the information that the model holds
about the bit and the total variation between the two models. The second bounds a gap directly.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from scipy import integrate, optimize, special

from fedcmi_flwr.errors import InputError

LOG2 = math.log(2)


@dataclass(frozen=True)
class ApproximateDP:
    """(epsilon, delta)-DP. Randomized response that fails at rate delta attains both terms.

    >>> round(ApproximateDP(1.0).total_variation, 4)
    0.4621
    """

    epsilon: float
    delta: float = 0.0

    def __post_init__(self) -> None:
        _require_non_negative("epsilon", self.epsilon)
        if not 0 <= self.delta <= 1:
            raise InputError(f"delta must lie between 0 and 1, not {self.delta}")

    @property
    def information(self) -> float:
        entropy = float(special.entr(special.expit([-self.epsilon, self.epsilon])).sum())
        return max(LOG2 - (1 - self.delta) * entropy, 0.0)

    @property
    def total_variation(self) -> float:
        return self.delta + (1 - self.delta) * math.tanh(self.epsilon / 2)

    def group(self, size: int) -> Self:
        """Return the guarantee for `size` changes at once. A delta of 1 guarantees nothing."""
        if self.delta == 0 or self.epsilon == 0:
            return type(self)(size * self.epsilon, min(size * self.delta, 1.0))
        # delta expm1(size epsilon) / expm1(epsilon), in logs because the numerator overflows.
        ratio = math.expm1(-size * self.epsilon) / math.expm1(-self.epsilon)
        log_delta = math.log(self.delta) + math.log(ratio) + (size - 1) * self.epsilon
        return type(self)(size * self.epsilon, math.exp(min(log_delta, 0.0)))


@dataclass(frozen=True)
class GaussianDP:
    """mu-Gaussian DP: the bit is as hard to tell as N(0, 1) from N(mu, 1).

    >>> round(GaussianDP(1.0).total_variation, 4)
    0.3829
    """

    mu: float

    def __post_init__(self) -> None:
        _require_non_negative("mu", self.mu)

    @property
    def information(self) -> float:
        def entropy(noise: float) -> float:
            density = math.exp(-(noise**2) / 2) / math.sqrt(2 * math.pi)
            return density * np.logaddexp(0, -self.mu * (self.mu / 2 + noise))

        return max(LOG2 - integrate.quad(entropy, -12, 12, epsabs=1e-13)[0], 0.0)

    @property
    def total_variation(self) -> float:
        return math.erf(self.mu / math.sqrt(8))

    def group(self, size: int) -> Self:
        """Return the guarantee for `size` changes at once."""
        return type(self)(size * self.mu)

    def epsilon(self, delta: float) -> float:
        """Return the least epsilon at which this is (epsilon, delta)-DP."""
        if not 0 < delta <= 1:
            raise InputError(f"delta must be above 0 and at most 1, not {delta}")

        # With epsilon = mu (mu/2 + t), delta = Phi(-t) - exp(epsilon) Phi(-t - mu). The scaled
        # complementary error function gives the second term without its huge and tiny factors.
        def excess(t: float) -> float:
            second = math.exp(-t * t / 2) * special.erfcx((t + self.mu) / math.sqrt(2)) / 2
            return special.ndtr(-t) - second - delta

        lowest = max(-self.mu / 2, -40.0)
        if excess(lowest) <= 0:
            return 0.0
        return self.mu * (self.mu / 2 + optimize.brentq(excess, lowest, 40.0))


@dataclass(frozen=True)
class ConcentratedDP:
    """rho-zCDP. Both divergences are at most rho; JS is at most an eighth of their sum."""

    rho: float

    def __post_init__(self) -> None:
        _require_non_negative("rho", self.rho)

    @property
    def information(self) -> float:
        return min(self.rho / 4, LOG2)

    @property
    def total_variation(self) -> float:
        return min(math.sqrt(self.rho / 2), 1.0)  # Pinsker

    def group(self, size: int) -> Self:
        """Return the guarantee for `size` changes at once."""
        return type(self)(size**2 * self.rho)


@dataclass(frozen=True)
class Limits:
    """Limits on the size of each expected gap, for a loss in [0, 1]. A limit of 1 says nothing."""

    level: Literal["record", "client"]
    epsilon: float  # for replacing one record or client, over the whole training
    delta: float
    out_of_sample: float
    participation: float
    total: float
    epsilon_all_runs: float | None = None  # on real nodes, over every run of the study


def limits(privacy: Mapping[str, Any], *, samples: int) -> Limits:
    """Return the limits on the gaps that follow from a privacy guarantee.

    Each figure comes from the guarantee that is best for it.

    Args:
        privacy: As a ledger stores it: a "level", a "delta", and one or more guarantees. "mu"
            (Gaussian DP) and "replace_epsilon" are for replacing one record or client. "epsilon"
            is for adding or removing one, so that a replacement is two changes. A
            "total_variation" is that between the models before and after one replacement.
        samples: n, the number of records that a client trains on.

    >>> result = limits({"level": "record", "delta": 1e-5, "mu": 0.2}, samples=10)
    >>> round(result.epsilon, 2), round(result.out_of_sample, 2), round(result.total, 2)
    (0.73, 0.08, 0.68)
    """
    level, delta = privacy.get("level"), privacy.get("delta")
    given = privacy.keys() & {"mu", "replace_epsilon", "epsilon"}
    if level not in ("record", "client") or delta is None or not given:
        raise InputError(
            'a privacy guarantee has a level ("record" or "client"), a delta, and mu, '
            f"replace_epsilon or epsilon, not {dict(privacy)}"
        )
    if samples < 1:
        raise InputError(f"samples must be at least 1, not {samples}")

    pairs: list[ApproximateDP] = []
    gaussian = [GaussianDP(privacy["mu"])] if "mu" in given else []
    if "replace_epsilon" in given:
        pairs.append(ApproximateDP(privacy["replace_epsilon"], delta))
    if "epsilon" in given:
        pairs.append(ApproximateDP(max(privacy["epsilon"], 0.0), delta).group(2))

    def limit(changes: int) -> float:
        each: list[GaussianDP | ApproximateDP] = [*gaussian, *pairs]
        limits = [guarantee.group(changes).total_variation for guarantee in each]
        return min(*limits, changes * privacy.get("total_variation", 1.0))

    stated = [*pairs, *(ApproximateDP(dp.epsilon(delta), delta) for dp in gaussian)]
    best = min(stated, key=lambda pair: (pair.delta, pair.epsilon))
    client = limit(samples if level == "record" else 1)
    return Limits(level, best.epsilon, best.delta, limit(1), client, client)


def _require_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise InputError(f"{name} must be a finite number, at least 0, not {value}")
