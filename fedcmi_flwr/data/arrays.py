"""An .npz file as a `Dataset`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.batch import batch_of
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.labels import ArrayLabels, array_labels, no_labels
from fedcmi_flwr.data.names import seem_missing, twin_clients
from fedcmi_flwr.data.notes import NOTES, Notes
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.npz import read_npz
from fedcmi_flwr.study.data_keys import DataKeys

EXACT_IN_FLOAT32 = 2**24


def array_names(data: DataKeys) -> tuple[str, str, list[str]]:
    """The names of the label's array, of the client's, and of the inputs that data.batch adds."""
    if isinstance(data.label, list):
        raise InputError(
            "data.label lists columns of a table. For arrays, name one with all labels."
        )
    label = data.label or "y"
    inputs = [name for name in dict.fromkeys(data.batch.values()) if name not in ("x", "y", label)]
    return label, data.client or "client", inputs


def read_arrays(path: Path, data: DataKeys) -> Dataset:
    if data.task == "next-token":
        raise InputError(f'data.task = "next-token" needs a table of texts, which {path} is not.')
    label, client, further = array_names(data)
    labels = [label] if data.has_labels else []
    arrays, stored = read_npz(path, ["x", *further, *labels, client, NOTES])
    notes = Notes.read(arrays.pop(NOTES).tobytes() if NOTES in arrays else None)
    data = notes.applied_to(data)
    first, *more = further if further and "x" not in stored else ["x", *further]
    needed = (first, *more, *labels, data.client)
    if missing := [name for name in needed if name and name not in arrays]:
        raise InputError(
            f"{path} has no array {missing[0]}, only {', '.join(stored)}. The inputs are x, or "
            "those in data.batch; data.label and data.client name the others."
        )
    raw, given = data.inputs == "raw", arrays[first]
    if given.ndim < 2 - raw or given.size == 0:
        raise InputError(
            f"{path}: {first} must be numbers shaped (records, ...), not {given.shape}"
        )
    for name, array in arrays.items():
        if array.shape[:1] != given.shape[:1]:
            raise InputError(
                f"{path}: {first} has {len(given)} records, but {name} is {array.shape}"
            )
    pixels = given.dtype == np.uint8 and not raw
    if data.inputs == "pixels" and not pixels:
        raise InputError(
            f'data.inputs = "pixels" is for uint8, but {path}: {first} is {given.dtype}'
        )
    x = _for_torch(given, f"{path}: {first}", keep_integers=raw or pixels)
    x = x if raw else channels_first(x)
    encoded = ArrayLabels(no_labels(len(x)), None, "unlabelled")
    if labels:
        encoded = array_labels(arrays[label], data, f"{path}: {label}")
    owner = _client_names(arrays[client], f"{path}: {client}") if client in arrays else None
    return Dataset(
        x,
        **encoded._asdict(),
        client=owner,
        label=label,
        image_shape=image_shape(x),
        warnings=(
            *notes.warnings,
            *(() if raw else _rounding(given, first)),
            *_odd_names(() if data.classes else encoded.classes or (), owner),
        ),
        more={name: _for_torch(arrays[name], f"{path}: {name}") for name in more},
        pixels=pixels,
        batch=batch_of(data, {first: "x", label: "y"}, more),
    )


def channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Images as torch expects them. Anything else stays as it is."""
    if x.ndim == 3 and x.dtype == np.uint8:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    return x


def image_shape(x: NDArray[Any]) -> tuple[int, ...] | None:
    return x.shape[1:] if x.ndim == 4 and x.shape[1] in (1, 3) else None


def _for_torch(array: NDArray[Any], where: str, *, keep_integers: bool = True) -> NDArray[Any]:
    """As float32, or else as one of bool, uint8 and int64: torch does little with the others."""
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{where} must be numbers shaped (records, ...), not {array.dtype} {array.shape}"
        )
    if keep_integers and array.dtype in (np.bool_, np.uint8):
        return array
    if keep_integers and array.dtype.kind != "f":
        if array.max(initial=0) > np.iinfo(np.int64).max:
            raise InputError(f"{where} has numbers too large for int64")
        return array.astype(np.int64, copy=False)
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    broken = np.flatnonzero(~np.isfinite(array).reshape(len(array), -1).all(axis=1))
    if broken.size:
        raise InputError(f"{where} has NaN or infinity, first in record {broken[0]}")
    return array


def _rounding(x: NDArray[Any], name: str) -> tuple[str, ...]:
    if x.dtype.kind not in "iu" or max(int(x.max()), -int(x.min())) <= EXACT_IN_FLOAT32:
        return ()
    return (
        f"The array {name} has whole numbers so large that float32 rounds them. Set "
        'data.inputs = "raw" to keep them, or centre and scale them first.',
    )


def _odd_names(classes: tuple[str, ...], client: NDArray[np.str_] | None) -> list[str]:
    """An array of text cannot hold a missing value, so numpy writes "nan" or "None" for one."""
    clients = [] if client is None else np.unique(client).tolist()
    remedy = "If it marks a missing value, leave those records out."
    return [
        *(
            f"{name!r} counts as a class. {remedy} If not, list the classes in data.classes."
            for name in seem_missing(classes)
        ),
        *(f"{name!r} counts as one client. {remedy}" for name in seem_missing(clients)),
        *twin_clients(clients, authors=True),
    ]


def _client_names(values: NDArray[Any], where: str) -> NDArray[np.str_]:
    if values.size != len(values):
        raise InputError(f"{where} must hold one id a record, not {values.shape}")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{where} has NaN, so some records have no client")
    if values.dtype.kind == "V":
        raise InputError(f"{where} must be numbers or text, not {values.dtype}")
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "backslashreplace")
    return values.ravel().astype(str)
