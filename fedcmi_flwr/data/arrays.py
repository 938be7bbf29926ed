"""Arrays, from an .npz file or from Python, as a `Dataset`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.batch import batch_of
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.labels import ArrayLabels, array_labels, no_labels
from fedcmi_flwr.data.names import client_names
from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.disk import read_npz
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import DataKeys

EXACT_IN_FLOAT32 = 2**24
DARKEST_IMAGES = 64  # some pixel of any set of images is at least this bright
SMALLEST_FLAT_IMAGE = 28 * 28
# An array of text cannot hold a missing value, so numpy writes one of these in its place.
PRINTED_MISSING = ("", "nan", "None", "<NA>", "NaT")


def array_names(data: DataKeys) -> tuple[str, str, list[str]]:
    """Return the names of the label's array, the client's, and the inputs that data.batch adds."""
    if isinstance(data.label, list):
        raise InputError(
            "data.label lists columns of a table, but these are arrays. Remove it, and give y a "
            "column for each label."
        )
    label = data.label or "y"
    inputs = [name for name in dict.fromkeys(data.batch.values()) if name not in ("x", "y", label)]
    return label, data.client or "client", inputs


def read_arrays(path: Path, data: DataKeys) -> Dataset:
    """Read from an .npz file the arrays that the study uses."""
    label, client, further = array_names(data)
    labels = [label] if data.has_labels else []
    arrays, stored = read_npz(path, ["x", *further, *labels, client])
    inputs = further if further and "x" not in stored else ["x", *further]
    if missing := [name for name in (*inputs, *labels, data.client) if name and name not in stored]:
        raise InputError(
            f"{path} has no array {missing[0]}, only {', '.join(stored)}. The inputs are x, or "
            "those in data.batch; data.label and data.client name the others."
        )
    return from_arrays(arrays, data, str(path))


def from_arrays(arrays: Mapping[str, NDArray[Any]], data: DataKeys, source: str) -> Dataset:
    """Check and convert arrays that have the names of `array_names`.

    Args:
        source: Names them in messages.
    """
    if data.task == "next-token":
        raise InputError(f'data.task = "next-token" needs a table of texts, which {source} is not.')
    label, client, further = array_names(data)
    first, *more = ["x", *further] if "x" in arrays else further
    _check_shapes(arrays, first, data, source)
    stored, is_raw = arrays[first], data.inputs == "raw"
    pixels = stored.dtype == np.uint8 and not is_raw
    if data.inputs == "pixels" and not pixels:
        raise InputError(
            f'data.inputs = "pixels" is for uint8, but {source}: {first} is {stored.dtype}'
        )
    x = _for_torch(stored, f"{source}: {first}", keep_integers=is_raw or pixels)
    x = x if is_raw else channels_first(x)
    labels = ArrayLabels(no_labels(len(x)), None, "unlabelled")
    if data.has_labels:
        labels = array_labels(arrays[label], data, f"{source}: {label}")
    inputs = {name: _for_torch(arrays[name], f"{source}: {name}") for name in more}
    return Dataset(
        x,
        **labels._asdict(),
        client=_clients(arrays[client], f"{source}: {client}") if client in arrays else None,
        label=label,
        image_shape=image_shape(x),
        more=inputs,
        pixels=pixels,
        batch=batch_of(data, {first: "x", label: "y"}, more),
        questions=(*_input_doubts(stored, x, first, data), *_class_doubts(labels.classes, data)),
        warnings=tuple(_unscaled_inputs(inputs)) if pixels else (),
    )


def channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Put the channels of images first, as torch expects. Anything else stays as it is."""
    if x.ndim == 3 and x.dtype == np.uint8:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        return np.ascontiguousarray(x.transpose(0, 3, 1, 2))
    return x


def image_shape(x: NDArray[Any]) -> tuple[int, ...] | None:
    return x.shape[1:] if x.ndim == 4 and x.shape[1] in (1, 3) else None


def _for_torch(array: NDArray[Any], where: str, *, keep_integers: bool = True) -> NDArray[Any]:
    """Convert to float32, or else to bool, uint8 or int64: torch does little with the others."""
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


def _check_shapes(
    arrays: Mapping[str, NDArray[Any]], first: str, data: DataKeys, source: str
) -> None:
    x = arrays[first]
    if x.ndim < (1 if data.inputs == "raw" else 2) or x.size == 0:
        raise InputError(f"{source}: {first} must be numbers shaped (records, ...), not {x.shape}")
    for name, array in arrays.items():
        if array.shape[:1] != x.shape[:1]:
            raise InputError(f"{source}: {first} has {len(x)} records, but {name} is {array.shape}")


def _clients(values: NDArray[Any], where: str) -> NDArray[np.str_]:
    if values.size != len(values) or values.dtype.kind == "V":
        raise InputError(
            f"{where} must hold one number or text a record, not {values.dtype} {values.shape}"
        )
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "backslashreplace")
    names = values.ravel().astype(str)
    if (is_missing := np.isin(names, (*PRINTED_MISSING, "inf", "-inf"))).any():
        raise InputError(
            f"{where} is missing in record {is_missing.argmax()} ({names[is_missing].item(0)!r}). "
            "Leave such records out, or give their client a name."
        )
    return client_names(names, authors=True)


def _input_doubts(
    stored: NDArray[Any], x: NDArray[Any], name: str, data: DataKeys
) -> Iterator[Question]:
    """Ask about whole numbers that the default conversion to `x` may spoil."""
    if data.inputs is not None or stored.dtype.kind not in "iu":
        return
    highest = max(int(stored.max()), -int(stored.min()))
    is_flat_image = x[0].size >= SMALLEST_FLAT_IMAGE and highest == 255
    is_image = is_flat_image or (image_shape(x) and highest >= DARKEST_IMAGES)
    if stored.dtype == np.uint8 and not is_image:
        yield Question(
            f"{name} is uint8, but does not look like images. Tokens, counts and 0/1 features are "
            "raw, and pixels are divided by 255.",
            (setting("inputs", "raw"), setting("inputs", "pixels")),
        )
    if highest > EXACT_IN_FLOAT32:
        yield Question(
            f"{name} has whole numbers so large that float32 would round them. Keep them raw, or "
            "centre and scale them first.",
            (setting("inputs", "raw"),),
        )


def _class_doubts(classes: tuple[str, ...] | None, data: DataKeys) -> Iterator[Question]:
    if classes and not data.classes and (marks := sorted({*classes} & {*PRINTED_MISSING})):
        yield Question(
            f"The label {marks[0]!r} may be a class, or else a missing value, whose records you "
            "should leave out.",
            (setting("classes", list(classes)),),
        )


def _unscaled_inputs(inputs: Mapping[str, NDArray[Any]]) -> Iterator[Remark]:
    if names := [name for name, array in inputs.items() if array.dtype == np.uint8]:
        yield Remark(
            "raw-inputs",
            f"Only the first input is divided by 255. The model gets {', '.join(names)} as uint8.",
        )
