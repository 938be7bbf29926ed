"""Losses from anyone's training code, turned into runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr

from fedcmi_flwr.analysis.layout import checked
from fedcmi_flwr.ledger import Facts, Role, Run, Table
from fedcmi_flwr.results.selection import Selection

UNFAIR_BELOW = 1e-6  # a two-sided p-value


def from_arrays(arrays: Mapping[str, ArrayLike], origin: str) -> Selection:
    """The arrays as one point with one round. `origin` names them in messages."""
    loss, V, U, draw = checked(arrays, origin)
    _, clients, _, samples, _ = loss.shape
    takes_part = (V[:, :, None] == np.arange(2))[..., None, None]
    chosen = U[..., None] == np.arange(2)
    roles = Role.of(takes_part, chosen)
    place = np.arange(loss[0].size, dtype=np.int32)
    record, client = place.astype(np.int64), place // np.int32(2 * samples)
    weight = np.ones(len(place), np.float32)
    runs = [
        Run(
            index=index,
            draw=int(draw[index]),
            table=Table(record, client, role.ravel(), weight, place),
            rounds=np.array([0]),
            losses={"loss": loss[index].reshape(1, -1)},
        )
        for index, role in enumerate(roles)
    ]
    _, firsts = np.unique(draw, return_index=True)  # a draw's later runs may repeat its bits
    warnings = [*_unfair("V", V[firsts]), *_unfair("U", U[firsts])]
    facts = Facts("", {"loss": [0.0, 1.0]}, "loss", sampling="dependent", warnings=warnings)
    study = {"population": {"clients": clients, "samples": samples}}
    return Selection(study, facts, "loss", round=0, runs=runs)


def _unfair(name: str, bits: NDArray[Any]) -> Iterator[str]:
    ones = int(np.count_nonzero(bits))
    if 2 * bdtr(min(ones, bits.size - ones), bits.size, 0.5) < UNFAIR_BELOW:
        yield (
            f"`{name}` is 1 in {ones / bits.size:.0%} of its places, which fair coins do not give. "
            "The results hold only if it was drawn at random, or the pairs' order was."
        )
