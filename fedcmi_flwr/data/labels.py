"""A label's raw values as class positions or as targets."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import PADDING, StoredLabel, Task
from fedcmi_flwr.data.names import plain_spelling, usual_spellings
from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

FEW_CLASSES = 20  # this many distinct values are taken for classes without question
MOST_CLASSES = 1000  # more than this need data.task
TAIL = 10  # the highest value of a count is this many times rarer than the most common
FLOAT32_MAX = float(np.finfo(np.float32).max)


class ArrayLabels(NamedTuple):
    """The fields of a `Dataset` that follow from an array of labels."""

    y: NDArray[Any]
    classes: tuple[str, ...] | None
    task: Task
    stored_label: StoredLabel = StoredLabel()
    segments: int | None = None


def array_labels(values: NDArray[Any], data: DataKeys, where: str) -> ArrayLabels:
    """Encode labels shaped [records, ...], and note the form in which users' functions get them.

    Args:
        where: Names the array in messages.
    """
    values = np.asarray(values)
    shape = values.shape[1:]
    rows = _checked(values.reshape(len(values), -1) if values.size and shape else values, where)
    dtype = {"b": "bool", "f": "float32"}.get(values.dtype.kind, "int64")
    if _is_segmentation(rows, shape, data):
        y, segments = _segments(rows, data, where)
        stored = StoredLabel(shape, dtype if data.classes is None else None)
        return ArrayLabels(y.reshape(values.shape), None, "segmentation", stored, segments)
    y, classes = encode_labels(rows, data, where)
    if data.task in ("regression", "multi-label") or (data.classes and rows.ndim == 1):
        dtype = y.dtype.name
    stored = StoredLabel(
        shape=None if shape == y.shape[1:] else shape,
        dtype=None if dtype == y.dtype.name else dtype,
        values=class_values(rows, data) if classes and rows.ndim == 1 else (),
    )
    return ArrayLabels(y, classes, task_of(classes, data), stored)


def class_values(values: NDArray[Any], data: DataKeys) -> tuple[float, ...]:
    """Return `StoredLabel.values` for a column of classes. Texts and declared classes have none."""
    if values.dtype.kind not in "iuf" or data.classes is not None:
        return ()
    distinct = np.unique(values).tolist()
    if distinct == list(range(len(distinct))):
        return ()
    return tuple(int(value) if value % 1 == 0 else value for value in distinct)


def encode_labels(
    values: NDArray[Any], data: DataKeys, where: str
) -> tuple[NDArray[Any], tuple[str, ...] | None]:
    """A `Dataset`'s `y` and `classes`. `where` names the values in messages."""
    values = _checked(np.asarray(values), where)
    if data.task == "multi-label":
        return _flags(values, where), None
    if _is_regression(values, data, where):
        return _targets(values, data, where), None
    if values.ndim == 2:
        return _from_one_hot(values, data, where)
    distinct, y, counts = np.unique(values, return_inverse=True, return_counts=True)
    names = [name_of(value) for value in distinct.tolist()]
    if data.classes is not None:
        y = declared_positions(names, data.classes, where, "data.classes")[y]
        return y, tuple(map(str, data.classes))
    if values.dtype.kind not in "biuf":
        usual = usual_spellings(dict(zip(names, counts.tolist(), strict=True)))
        positions = {name: index for index, name in enumerate(dict.fromkeys(usual.values()))}
        y, names = np.array([positions[usual[name]] for name in names])[y], list(positions)
    if len(names) == 1 and not data.is_on_nodes:
        raise InputError(
            f"{where} is constant: every record has {names[0]!r}. Choose another label with "
            "data.label, or list all classes in data.classes if this file holds only one of them."
        )
    return y.astype(np.int64), tuple(names)


def label_questions(
    y: NDArray[Any],
    classes: Sequence[str] | None,
    label: str,
    keys: DataKeys,
    *,
    are_images: bool = False,
) -> list[Question]:
    """Ask for data.task where the label's values would suit another task too."""
    if keys.task or keys.classes:
        return []
    if classes is None:
        if y.dtype.kind != "f" or not is_zero_or_one(y):
            return []
        doubt = f"The label {label!r} has several values a record, each 0 or 1."
        tasks = ["classes" if is_one_hot(y) else "multi-label", "regression"]
    elif all(re.fullmatch(r"-?\d+", name) for name in classes):
        if keys.is_on_nodes and len(classes) <= FEW_CLASSES:
            return []  # the server judges that from all the nodes' counts
        if _are_class_numbers(np.array(classes, float), np.bincount(y), are_images=are_images):
            return []
        doubt = (
            f"The label {label!r} holds {len(classes):,} different whole numbers. Is it a count or "
            "another quantity, or are they classes in no order?"
        )
        tasks = ["regression", "classes"]
    elif len(classes) > max(FEW_CLASSES, min(MOST_CLASSES, len(y) // 2)):
        doubt = (
            f"The label {label!r} has {len(classes):,} distinct texts in {len(y):,} records. "
            "Choose another with data.label, unless they are classes."
        )
        tasks = ["classes"]
    else:
        return []
    return [Question(doubt, tuple(setting("task", task) for task in tasks))]


def no_labels(records: int) -> NDArray[np.int64]:
    return np.zeros(records, np.int64)


def task_of(classes: tuple[str, ...] | None, data: DataKeys) -> Task:
    return data.task or ("regression" if classes is None else "classes")


def is_zero_or_one(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


def is_one_hot(values: NDArray[Any]) -> bool:
    return is_zero_or_one(values) and bool((values.sum(axis=1) == 1).all())


def name_of(value: object) -> str:
    """A class or category as text, the same whether a file stored 3 or 3.0, True or true."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def declared_positions(
    names: Sequence[str], declared: Sequence[int | str], where: str, key: str
) -> NDArray[np.int64]:
    """Return each name's position in a list from the study: as spelled, else in any spelling."""
    exact = {str(value): position for position, value in enumerate(declared)}
    if len(exact) < len(declared):
        raise InputError(f"{key} lists a value twice.")
    loose = {_loosely(value): position for value, position in exact.items()}
    for name in names:
        if _loosely(name) not in loose:
            raise InputError(f"{where} has the value {name!r}, which {key} does not list.")
    return np.array([exact.get(name, loose[_loosely(name)]) for name in names], dtype=np.int64)


def _loosely(name: str) -> str:
    """Return a name's plain spelling, in which 07 is 7 too."""
    return re.sub(r"^0+(\d+)$", r"\1", plain_spelling(name))


def _checked(values: NDArray[Any], where: str) -> NDArray[Any]:
    """Numbers or text with nothing missing, as [N] or as [N, several]."""
    if values.ndim not in (1, 2) or values.size == 0:
        raise InputError(
            f"{where} has shape {values.shape}, but a label is [records, ...]. "
            "Choose another with data.label."
        )
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "backslashreplace")
    if values.dtype.kind in "biuf":
        missing = ~np.isfinite(values)
    elif values.dtype.kind in "OTU":
        missing = np.array([not (isinstance(text, str) and text.strip()) for text in values.flat])
    else:
        raise InputError(f"{where} holds {values.dtype}, but data.label needs numbers or text.")
    if missing.any():
        first = missing.reshape(len(values), -1).any(axis=1).argmax()
        raise InputError(
            f"{where} is missing or not finite at index {first} ({missing.sum():,} in all). "
            "Remove those records, or choose another label with data.label."
        )
    return values[:, 0] if values.shape[1:] == (1,) else values


def _is_segmentation(rows: NDArray[Any], shape: tuple[int, ...], data: DataKeys) -> bool:
    """Tell whether a record has a class for each pixel or token, and not one class or targets."""
    if rows.ndim == 1 or data.task not in (None, "classes"):
        return False
    if data.task == "classes" or data.classes is not None:
        return len(shape) > 1 or not is_one_hot(rows)
    return len(shape) > 1 and (rows.dtype.kind != "f" or is_zero_or_one(rows))


def _segments(rows: NDArray[Any], data: DataKeys, where: str) -> tuple[NDArray[np.int64], int]:
    """Return each pixel's or token's class, and the number of classes."""
    if data.classes is not None:
        distinct, places = np.unique(rows, return_inverse=True)
        names = np.array([name_of(value) for value in distinct.tolist()])
        positions, counts = np.full(len(names), PADDING), names != str(PADDING)
        positions[counts] = declared_positions(
            names[counts].tolist(), data.classes, where, "data.classes"
        )
        y = positions[places]
    elif rows.dtype.kind in "biu" or (rows.dtype.kind == "f" and not (rows % 1).any()):
        y = rows.astype(np.int64)
    else:
        raise InputError(
            f"{where} has several values a record that are not whole numbers. List the classes "
            'in data.classes, or set data.task = "regression".'
        )
    if not (is_labelled := (y >= 0).any(axis=1)).all():
        raise InputError(
            f"{where} has only negative values at index {is_labelled.argmin()}, which mark pixels "
            'or tokens without a class. Remove such records, or set data.task = "regression".'
        )
    return y, len(data.classes) if data.classes else max(2, int(y.max()) + 1)


def _is_regression(values: NDArray[Any], data: DataKeys, where: str) -> bool:
    if data.task == "regression" and data.classes is not None:
        raise InputError(f'{where}: data.classes has no meaning with data.task = "regression".')
    if data.task is not None or data.classes is not None:
        return data.task == "regression"
    if values.ndim == 2:
        return values.dtype.kind in "iuf"
    return values.dtype.kind == "f" and bool((values % 1).any())


def _from_one_hot(
    values: NDArray[Any], data: DataKeys, where: str
) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    width = values.shape[1]
    if not is_one_hot(values):
        raise InputError(
            f"{where} has {width} values a record that are not one-hot. Set data.task to "
            '"classes" for a class at each position, or to "multi-label" or "regression".'
        )
    classes = tuple(map(str, data.classes or range(width)))
    if not len(classes) == len(set(classes)) == width:
        raise InputError(f"{where} has {width} one-hot columns: data.classes must name each once.")
    return values.argmax(axis=1).astype(np.int64), classes


def _flags(values: NDArray[Any], where: str) -> NDArray[np.float32]:
    if not is_zero_or_one(values):
        raise InputError(
            f'{where} has values other than 0 and 1. data.task = "multi-label" needs a column of '
            "those for each label."
        )
    return values.reshape(len(values), -1).astype(np.float32)


def _targets(values: NDArray[Any], data: DataKeys, where: str) -> NDArray[np.float32]:
    if values.dtype.kind not in "biuf":
        raise InputError(
            f"{where} holds text such as {str(values.flat[0])!r}, but "
            'data.task = "regression" needs numbers.'
        )
    if (values == values[0]).all() and not data.is_on_nodes:
        raise InputError(
            f"{where} is constant: every record has {values[0]}. Choose another label with "
            "data.label."
        )
    if float(np.abs(values).max()) > FLOAT32_MAX:
        raise InputError(f"{where} has numbers too large for float32. Give it in larger units.")
    return values.reshape(len(values), -1).astype(np.float32)


def _are_class_numbers(
    values: NDArray[np.float64], counts: NDArray[np.int64], *, are_images: bool
) -> bool:
    """Tell whether whole numbers can only be meant as classes, unlike counts, grades or ages."""
    is_numbered = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    if len(values) < 3 or (are_images and (is_numbered or len(values) <= FEW_CLASSES)):
        return True
    has_tail = TAIL * counts[values.argmax()] <= counts.max()
    return bool(is_numbered and len(values) <= FEW_CLASSES and not has_tail)
