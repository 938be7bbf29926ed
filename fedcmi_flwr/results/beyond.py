"""A point's results beyond its pool, from each client's means."""

import numpy as np

from fedcmi_flwr.analysis import beyond
from fedcmi_flwr.analysis.gaps import GAP_SIGNS, RISKS, contrast
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.pooled import LEVELS
from fedcmi_flwr.results.objects import BeyondPool, Estimates
from fedcmi_flwr.results.selection import Selection


def beyond_pool(selection: Selection, by_client: Floats, of_pool: Estimates) -> BeyondPool:
    """From the means [client, 3], and the pool's own risks with each client counting once."""
    sign, ends = selection.sign, selection.ends
    risk = {
        name: beyond.mean(own, ends, noise=of_pool[name].se or 0)
        for name, own in zip(RISKS, by_client.T, strict=True)
    }
    gap = gaps(by_client, sign)
    return BeyondPool(
        clients=int(np.isfinite(by_client.T[1 if selection.facts.alone else 2]).sum()),
        risk={"unseen": risk["unseen"]},
        gap={name: gap[name] for name in LEVELS},
        new_client=beyond.new_client(by_client[:, 2], ends),
        _risk=risk,
        _gap=gap,
        _gap_difference=beyond.mean(contrast(by_client, sign * np.array([1, -2, 1]))),
    )


def gaps(by_client: Floats, sign: int) -> Estimates:
    found = {name: contrast(by_client, sign * np.array(own)) for name, own in GAP_SIGNS.items()}
    # This gap is mostly the noise of each client's own records, which hides no rare client.
    within = {"out_of_sample": beyond.mean(found["out_of_sample"], hidden_skew=0)}
    return {name: beyond.mean(own) for name, own in found.items()} | within


def change(difference: Floats, sign: int) -> dict[str, Estimates]:
    """The risks and gaps of one point less another's, paired by client."""
    risk = dict(zip(RISKS, map(beyond.mean, difference.T), strict=True))
    return {"risk": risk, "gap": gaps(difference, sign)}
