"""Pooling sites' values by a random-effects meta-analysis (Debray et al. 2017)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, logit

from fedcmi_flwr.analysis.beyond import Range
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, student

Scale = Literal["logit", "log", "plain"]

# For each scale: the way there, its derivative, and the way back.
SCALES: dict[Scale, tuple[Any, Any, Any]] = {
    "logit": (logit, lambda value: 1 / (value * (1 - value)), expit),
    "log": (np.log, np.reciprocal, np.exp),
    "plain": (np.asarray, np.ones_like, np.asarray),
}


@dataclass(frozen=True)
class RandomEffects:
    """The sites' true values, taken for a sample from a normal distribution on `scale`."""

    mean: Estimate  # its `se` is None, since that is on the other scale
    tau: float  # the standard deviation between sites, on `scale`
    new_site: Range  # holds a new site's true value 19 times in 20
    sites: int
    scale: Scale


def pool(values: Floats, variances: Floats, scale: Scale) -> RandomEffects | None:
    """Pool by REML, with Hartung and Knapp's interval. It is None if a site's value is at an end.

    Args:
        values: One for each site, of at least three.
        variances: Theirs, on the values' own scale.
    """
    forth, derivative, back = SCALES[scale]
    with np.errstate(divide="ignore", invalid="ignore"):
        y, v = forth(values), variances * derivative(values) ** 2
    if not (np.isfinite([y, v]).all() and (v > 0).all()):
        return None

    def restricted_deviance(tau: float) -> float:
        weights = 1 / (v + tau**2)
        residuals = y - np.average(y, weights=weights)
        return float(np.log(weights.sum()) - np.log(weights).sum() + weights @ residuals**2)

    search = {"bounds": (0, 2 * np.ptp(y) + 1e-9), "options": {"xatol": 1e-9}}
    tau = float(minimize_scalar(restricted_deviance, method="bounded", **search).x)
    weights, count = 1 / (v + tau**2), len(y)
    mean = np.average(y, weights=weights)
    variance = np.average((y - mean) ** 2, weights=weights) / (count - 1)
    sides = np.array([-1, 1]) * student(count - 1) * variance**0.5
    between = max(tau**2, _least_detectable(v))
    new = np.array([-1, 1]) * student(count - 2) * (between + variance) ** 0.5
    estimate = Estimate(float(back(mean)), None, *back(mean + sides).tolist())
    return RandomEffects(estimate, tau, Range(*back(mean + new).tolist()), count, scale)


def _least_detectable(variances: Floats) -> float:
    """Return the tau² that so noisy sites could hide: two standard errors of an estimate of 0.

    A range that trusts a smaller estimate holds as few as 70% of new sites. The typical variance
    is that of Higgins and Thompson (2002).
    """
    weights, dof = 1 / variances, len(variances) - 1
    typical = dof * weights.sum() / (weights.sum() ** 2 - weights @ weights)
    return float(2 * typical * (2 / dof) ** 0.5)
