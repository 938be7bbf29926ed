"""A point's results beyond its pool, from each client's means."""

import numpy as np

from fedcmi_flwr.analysis import beyond
from fedcmi_flwr.analysis.gaps import GAP_SIGNS, RISKS, Risks, contrast
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import of_difference
from fedcmi_flwr.results.findings import Estimates
from fedcmi_flwr.results.objects import BeyondPool
from fedcmi_flwr.results.selection import Selection


def beyond_pool(selection: Selection, by_client: Floats, of_pool: Risks) -> BeyondPool:
    """Estimate from the means [client, 3], and the pool's risks with each client counting once."""
    sign, ends, within = of_pool.sign, of_pool.ends, of_pool.risk
    worse = 0 if selection.best == "zero" else 1
    risk = {
        name: beyond.mean(values, ends, worse=worse * sign, noise=within[name].se or 0)
        for name, values in zip(RISKS, by_client.T, strict=True)
    }
    return BeyondPool(
        clients=int(np.isfinite(by_client.T[1 if selection.facts.alone else 2]).sum()),
        risk=risk,
        gap=_gaps(by_client, of_pool, worse),
        new_client=beyond.new_client(by_client[:, 2]),
        observed=beyond.observed(by_client[:, 2]),
        gap_difference=beyond.mean(
            contrast(by_client, sign * np.array([1, -2, 1])), of_difference(of_difference(ends))
        ),
    )


def change(difference: Floats, of_pool: Risks) -> dict[str, Estimates]:
    """Estimate one point less another, from the difference of their means [client, 3].

    `of_pool` is the difference of their risks, which knows the range and the sign.
    """
    roles = zip(RISKS, difference.T, strict=True)
    risk = {name: beyond.mean(values, of_pool.ends) for name, values in roles}
    return {"risk": risk, "gap": _gaps(difference, of_pool, worse=0)}


def _gaps(by_client: Floats, of_pool: Risks, worse: int) -> Estimates:
    ends = of_difference(of_pool.ends)
    return {
        name: beyond.mean(contrast(by_client, of_pool.sign * np.array(signs)), ends, worse=worse)
        for name, signs in GAP_SIGNS.items()
    }
