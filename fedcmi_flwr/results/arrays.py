"""Losses from anyone's training code, turned into runs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr, stdtr

from fedcmi_flwr.analysis.gaps import Risks, losses_by_role
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.layout import checked, checked_pool
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Role, Run, Table
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.results.selection import Selection

UNFAIR_BELOW = 1e-6  # a two-sided p-value
REVERSED_BELOW = 1e-3  # a one-sided one
FEWEST_TO_REPEAT = 64  # bits, which then never repeat by chance
JOINED = Remark(
    "draws-joined",
    "Runs of different draws have the very same `U`, so they are counted as one draw.",
)
UNFAIR = Remark(
    "unfair-bits",
    "There is no information or bound, since `V` or `U` is far from fair coins. The gaps compare "
    "the clients and records that they mark.",
)


def from_arrays(arrays: Mapping[str, ArrayLike], origin: str) -> Selection:
    """Return the arrays as one point with one round. `origin` names them in messages."""
    loss, V, U, draw = checked(arrays, origin)
    _, clients, _, samples, _ = loss.shape
    takes_part = (V[:, :, None] == np.arange(2))[..., None, None]
    chosen = U[..., None] == np.arange(2)
    roles = Role.of(takes_part, chosen)
    place = np.arange(loss[0].size, dtype=np.int32)
    record, seat = place.astype(np.int64), place // np.int32(2 * samples)
    seated, pool, left_out = checked_pool(arrays, draw, clients, origin) or (None, None, [])
    remarks, joined = [], _joined_draws(U, draw)
    if joined.max() < draw.max():
        remarks.append(JOINED)
    draw = joined
    _refuse_reversed(losses_by_role(loss, V, U), draw, origin)
    weight = np.full(len(place), 2, np.float32)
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
    is_fair = _is_fair(V[firsts]) and _is_fair(U[firsts])
    if not is_fair:
        remarks.append(UNFAIR)
    facts = Facts(
        "",
        {"loss": [0.0, 1.0]},
        "loss",
        sampling="pool" if pool else "dependent",
        pool=pool,
        left_out=left_out,
        warnings=[*remarks],
    )
    study = {"population": {"clients": clients, "samples": samples}}
    return Selection(study, facts, "loss", round=0, runs=runs, has_fair_bits=is_fair)


def pool_arrays(selection: Selection) -> dict[str, Any]:
    """Return the arrays that say which of a pool's clients were drawn, if there is a pool."""
    facts, pairs = selection.facts, selection.study["population"]["clients"]
    if facts.sampling != "pool" or not facts.pool:
        return {}
    by_place = [run.table.client[np.argsort(run.table.place)] for run in selection.runs]
    return {
        "client": np.reshape(by_place, (len(by_place), pairs, 2, -1))[..., 0],
        "pool": np.array(facts.pool, str),
        "left_out": np.array(facts.left_out, str),
    }


def _is_fair(bits: NDArray[Any]) -> bool:
    ones = int(np.count_nonzero(bits))
    return bool(2 * bdtr(min(ones, bits.size - ones), bits.size, 0.5) >= UNFAIR_BELOW)


def _joined_draws(U: NDArray[Any], draw: NDArray[Any]) -> NDArray[Any]:
    """Return the draws, with those that start from the very same `U` counted as one.

    Such runs most likely share their data. If they do not, the intervals are only wider.
    """
    if U[0].size < FEWEST_TO_REPEAT:
        return draw
    _, firsts, position = np.unique(draw, return_index=True, return_inverse=True)
    numbers: dict[bytes, int] = {}
    joined = [numbers.setdefault((bits != 0).tobytes(), len(numbers)) for bits in U[firsts]]
    return np.array(joined)[position]


def _refuse_reversed(selected: Floats, draw: NDArray[Any], origin: str) -> None:
    """Refuse losses [3, R, K, n] that are clearly worse where the model trained than elsewhere."""
    gaps = Risks.of_runs(selected.mean(axis=(2, 3)).T, draw).gap
    levels = ("U", "out_of_sample", "records"), ("V", "participation", "clients")
    for (bits, name, what), steps in zip(levels, np.diff(selected, axis=0), strict=True):
        value, se = gaps[name].value or 0, gaps[name].se
        if se is None or value >= -1e-9 * np.abs(selected).max():  # or it is only rounding
            continue
        se = max(se, steps.std() / steps.size**0.5)  # few draws can agree by accident
        if not se or stdtr(draw.max(), value / se) < REVERSED_BELOW:
            raise InputError(
                f"{origin}: the model does clearly worse on the {what} that trained it than on "
                f"others. `{bits}` must be the position of the one that trained, and lower must be "
                "better in `loss`: give the error in place of an accuracy."
            )
