"""Losses from anyone's training code, turned into runs."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, stdtr

from fedcmi_flwr.analysis.gaps import Risks, select
from fedcmi_flwr.analysis.layout import checked, checked_pool
from fedcmi_flwr.ledger import Facts, Role, Run, Table
from fedcmi_flwr.results.selection import Selection

UNFAIR_BELOW = 1e-6  # a two-sided p-value
BACKWARDS_BELOW = 1e-3  # a one-sided one
FEWEST_TO_REPEAT = 64  # bits, which then never repeat by chance


def from_arrays(arrays: Mapping[str, ArrayLike], origin: str) -> Selection:
    """The arrays as one point with one round. `origin` names them in messages."""
    loss, V, U, draw = checked(arrays, origin)
    _, clients, _, samples, _ = loss.shape
    takes_part = (V[:, :, None] == np.arange(2))[..., None, None]
    chosen = U[..., None] == np.arange(2)
    roles = Role.of(takes_part, chosen)
    place = np.arange(loss[0].size, dtype=np.int32)
    record, seat = place.astype(np.int64), place // np.int32(2 * samples)
    seated, pool, left_out = checked_pool(arrays, draw, clients, origin) or (None, None, [])
    weight = np.ones(len(place), np.float32)
    runs = [
        Run(
            index=index,
            draw=int(draw[index]),
            table=Table(
                record, seat if seated is None else seated[index, seat], role.ravel(), weight, place
            ),
            rounds=np.array([0]),
            losses={"loss": loss[index].reshape(1, -1)},
        )
        for index, role in enumerate(roles)
    ]
    _, firsts = np.unique(draw, return_index=True)  # a draw's later runs may repeat its bits
    warnings = [*_unfair("V", V[firsts]), *_unfair("U", U[firsts])]
    warnings += [*_repeated(U[firsts]), *_backwards(select(loss, V, U).mean(axis=(2, 3)).T, draw)]
    facts = Facts(
        "",
        {"loss": [0.0, 1.0]},
        "loss",
        sampling="pool" if pool else "dependent",
        pool=pool,
        left_out=left_out,
        warnings=warnings,
    )
    study = {"population": {"clients": clients, "samples": samples}}
    return Selection(study, facts, "loss", round=0, runs=runs)


def pool_arrays(selection: Selection) -> dict[str, Any]:
    """Those that say which clients were drawn. Without them, a pool would read as new clients."""
    facts, pairs = selection.facts, selection.study["population"]["clients"]
    if facts.sampling != "pool" or not facts.pool:
        return {}
    by_place = [run.table.client[np.argsort(run.table.place)] for run in selection.runs]
    return {
        "client": np.reshape(by_place, (len(by_place), pairs, 2, -1))[..., 0],
        "pool": np.array(facts.pool, str),
        "left_out": np.array(facts.left_out, str),
    }


def _unfair(name: str, bits: NDArray[Any]) -> Iterator[str]:
    ones = int(np.count_nonzero(bits))
    if 2 * bdtr(min(ones, bits.size - ones), bits.size, 0.5) < UNFAIR_BELOW:
        yield (
            f"`{name}` is 1 in {ones / bits.size:.0%} of its places, which fair coins do not give. "
            "The results hold only if it was drawn at random, or the pairs' order was."
        )


def _repeated(U: NDArray[Any]) -> Iterator[str]:
    """Of the bits of each draw's first run."""
    if U[0].size >= FEWEST_TO_REPEAT and len({(bits != 0).tobytes() for bits in U}) < len(U):
        yield (
            "Runs that count as different draws have the very same `U`. If they share their data "
            "too, give them one number in `draw`, or the intervals are too narrow."
        )


def _backwards(by_run: NDArray[Any], draw: NDArray[Any]) -> Iterator[str]:
    gaps = Risks.of_runs(by_run, draw).gap
    for bits, name, what in (("V", "participation", "clients"), ("U", "out_of_sample", "records")):
        value, se = gaps[name].value or 0, gaps[name].se
        if (
            value < 0
            and se is not None
            and (not se or stdtr(draw.max(), value / se) < BACKWARDS_BELOW)
        ):
            yield (
                f"The model does clearly worse on the {what} that trained it than on others. Check "
                f"that `{bits}` is the position of the one that trained, and that lower is better "
                "in `loss`."
            )
