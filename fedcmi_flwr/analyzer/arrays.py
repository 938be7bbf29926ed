"""Losses from anyone's training code, checked and turned into runs."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analyzer.selection import Selection
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, Role, Run, Table

NAMES = ("loss", "V", "U", "draw")
# Beyond this a loss's second moment, and then its variance, overflows.
HUGE = 1e60


def read_npz(file: Path) -> dict[str, NDArray[Any]]:
    if not file.exists():
        raise InputError(f"{file} does not exist. Give a ledger's folder or an .npz file.")
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for name in NAMES:
                if f"{name}.npy" in archive.namelist():
                    arrays[name] = _read_array(archive, name, file)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise InputError(f"{file} is neither a ledger's folder nor an intact .npz file") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    return arrays


def _read_array(archive: zipfile.ZipFile, name: str, file: Path) -> NDArray[Any]:
    try:
        with archive.open(f"{name}.npy") as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError:
        raise InputError(
            f"{file}: `{name}` is damaged or holds pickled objects, which are never loaded. "
            "Save it as an array of numbers."
        ) from None


def from_arrays(arrays: Mapping[str, ArrayLike], origin: str) -> Selection:
    """The arrays as one point with one round. `origin` names them in messages."""
    loss, V, U, draw = _checked(arrays, origin)
    _, clients, _, samples, _ = loss.shape
    takes_part = (V[:, :, None] == np.arange(2))[..., None, None]
    chosen = U[..., None] == np.arange(2)
    roles = np.where(
        takes_part,
        np.where(chosen, np.int8(Role.TRAIN), np.int8(Role.VAL)),
        np.where(chosen, np.int8(Role.SPARE), np.int8(Role.UNSEEN)),
    )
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
    return Selection(
        index=0,
        settings={},
        design=None,
        population={"clients": clients, "samples": samples},
        facts=Facts(data_hash="", losses={"loss": [0.0, 1.0]}, sampling="dependent"),
        loss="loss",
        round=0,
        runs=runs,
        diverged=[],
        unfinished=0,
    )


def _checked(arrays: Mapping[str, ArrayLike], origin: str) -> tuple[NDArray[Any], ...]:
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
