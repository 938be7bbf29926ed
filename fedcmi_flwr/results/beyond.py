"""A point's results beyond its pool, from each client's means."""

import numpy as np

from fedcmi_flwr.analysis import beyond
from fedcmi_flwr.analysis.gaps import GAP_SIGNS, RISKS, Risks, contrast
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Ends, Estimate, of_difference
from fedcmi_flwr.results.findings import Estimates
from fedcmi_flwr.results.objects import BeyondPool
from fedcmi_flwr.results.selection import Selection


def beyond_pool(selection: Selection, by_client: Floats, of_pool: Risks) -> BeyondPool:
    """Estimate from the means [client, 3], and the pool's risks with each client counting once."""
    sign, ends, within = of_pool.sign, of_pool.ends, of_pool.risk
    worse = 0 if selection.best == "zero" else 1
    risk = {
        name: _mean(values, ends, of_pool, worse * sign, noise=within[name].se or 0)
        for name, values in zip(RISKS, by_client.T, strict=True)
    }
    difference = contrast(by_client, sign * np.array([1, -2, 1]))
    return BeyondPool(
        clients=int(np.isfinite(by_client.T[1 if selection.facts.alone else 2]).sum()),
        risk=risk,
        gap=_gaps(by_client, of_pool, worse),
        new_client=beyond.new_client(by_client[:, 2]),
        observed=beyond.observed(by_client[:, 2]),
        gap_difference=_mean(difference, of_difference(of_difference(ends)), of_pool, worse=0),
    )


def change(difference: Floats, of_pool: Risks) -> dict[str, Estimates]:
    """Estimate one point less another, from the difference of their means [client, 3].

    `of_pool` is the difference of their risks, which knows the range and the sign.
    """
    roles = zip(RISKS, difference.T, strict=True)
    risk = {name: _mean(values, of_pool.ends, of_pool, worse=0) for name, values in roles}
    return {"risk": risk, "gap": _gaps(difference, of_pool, worse=0)}


def _gaps(by_client: Floats, of_pool: Risks, worse: int) -> Estimates:
    ends = of_difference(of_pool.ends)
    return {
        name: _mean(contrast(by_client, of_pool.sign * np.array(signs)), ends, of_pool, worse)
        for name, signs in GAP_SIGNS.items()
    }


def _mean(values: Floats, ends: Ends, of_pool: Risks, worse: int, noise: float = 0.0) -> Estimate:
    """Return `beyond.mean`, with room for losses that none of the pool's records has."""
    estimate = beyond.mean(values, worse=worse, noise=noise)
    every_role, sides = np.full(len(RISKS), True), np.array([worse <= 0, worse >= 0], float)
    return of_pool.unobserved.beyond_pool().lengthen(estimate, every_role, sides).cut(ends)
