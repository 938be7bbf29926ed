"""Checks that arrays from anyone's training code are a supersample's losses and bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.errors import InputError

NAMES = ("loss", "V", "U", "draw", "client", "pool", "left_out")
# Beyond this a loss's second moment, and then its variance, overflows.
HUGE = 1e60


def checked(arrays: Mapping[str, ArrayLike], origin: str) -> tuple[NDArray[Any], ...]:
    """`loss`, `V`, `U` and `draw`, with draws numbered from 0. Errors start with `origin`."""

    def numbers(name: str) -> NDArray[Any]:
        if name not in arrays:
            raise InputError(f"{origin}: `{name}` is missing. The arrays are loss, V, U and draw.")
        try:
            array = np.asarray(arrays[name])
        except ValueError:
            raise InputError(f"{origin}: `{name}` has rows of different lengths") from None
        if array.dtype.kind not in "biuf":
            raise InputError(f"{origin}: `{name}` must hold real numbers, not {array.dtype}")
        if not np.isfinite(array).all():
            where = np.argwhere(~np.isfinite(array))[0].tolist()
            raise InputError(f"{origin}: `{name}` holds NaN or infinity, first at {where}")
        return array

    def shaped(name: str, axes: str, shape: tuple[int, ...]) -> NDArray[Any]:
        array = numbers(name)
        if array.shape != shape:
            raise InputError(
                f"{origin}: `{name}` has shape {array.shape}, and to match `loss` it must be "
                f"[{axes}] = {shape}"
            )
        return array

    loss = numbers("loss")
    if loss.ndim != 5 or loss.shape[2::2] != (2, 2) or not loss.size:
        raise InputError(
            f"{origin}: `loss` has shape {loss.shape}, and must be [R, K, 2, n, 2] with R, K and "
            "n at least 1"
        )
    if max(float(loss.max()), -float(loss.min())) > HUGE:
        raise InputError(f"{origin}: `loss` goes beyond {HUGE:g}. Did the training diverge?")
    V, U = shaped("V", "R, K", loss.shape[:2]), shaped("U", "R, K, 2, n", loss.shape[:4])
    for name, bits in (("V", V), ("U", U)):
        if len(others := bits[(bits != 0) & (bits != 1)]):
            raise InputError(f"{origin}: `{name}` must hold only 0 and 1, not {others[0]}")
    draw = shaped("draw", "R", loss.shape[:1]) if "draw" in arrays else np.arange(len(loss))
    if (draw % 1).any():
        raise InputError(f"{origin}: `draw` must hold whole numbers")
    return loss, V, U, np.unique(draw, return_inverse=True)[1]


def checked_pool(
    arrays: Mapping[str, ArrayLike], draw: NDArray[Any], pairs: int, origin: str
) -> tuple[NDArray[np.int32], list[str], list[str]] | None:
    """`client` as [R, 2K], and the names in `pool` and `left_out`, if the arrays have them."""
    if not (given := [name for name in ("client", "pool", "left_out") if name in arrays]):
        return None
    if given[:2] != ["client", "pool"]:
        raise InputError(f"{origin}: `client` holds positions in `pool`, so give both or neither")
    try:
        client, pool, left_out = (
            np.asarray(arrays.get(name, np.array([], str))) for name in NAMES[4:]
        )
    except ValueError:
        raise InputError(f"{origin}: `client` or `pool` has rows of different lengths") from None
    for name, ids in (("pool", pool), ("left_out", left_out)):
        if ids.ndim != 1 or ids.dtype.kind not in "iuU" or len(np.unique(ids)) < len(ids):
            raise InputError(f"{origin}: `{name}` must list distinct names or whole numbers")
    if client.shape != (shape := (len(draw), pairs, 2)):
        raise InputError(
            f"{origin}: `client` has shape {client.shape}, and to match `loss` it must be "
            f"[R, K, 2] = {shape}"
        )
    if client.dtype.kind not in "iu" or client.min() < 0 or client.max() >= len(pool):
        raise InputError(f"{origin}: `client` must hold whole numbers from 0 to {len(pool) - 1}")
    seats = client.reshape(len(draw), -1).astype(np.int32)
    if (twice := (np.diff(np.sort(seats)) == 0).any(axis=1)).any():
        raise InputError(f"{origin}: `client` has one client twice in run {twice.argmax()}")
    if (other := (seats != seats[np.unique(draw, return_index=True)[1][draw]]).any(axis=1)).any():
        raise InputError(
            f"{origin}: run {other.argmax()} has other clients than the first run of its `draw`"
        )
    return seats, list(map(str, pool.tolist())), list(map(str, left_out.tolist()))
