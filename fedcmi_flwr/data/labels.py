"""A label's raw values as class positions or as targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys, Task

FEW_CLASSES = 20  # this many distinct values are taken for classes without question
MOST_CLASSES = 1000  # more than this need data.task
FLOAT32_MAX = float(np.finfo(np.float32).max)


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
    distinct, y = np.unique(values, return_inverse=True)
    names = [name_of(value) for value in distinct.tolist()]
    if data.classes is not None:
        y = declared_positions(names, data.classes, where, "data.classes")[y]
        return y, tuple(map(str, data.classes))
    if len(names) == 1:
        raise InputError(
            f"{where} is constant: every record has {names[0]!r}. Choose another label with "
            "data.label, or list all classes in data.classes if this file holds only one of them."
        )
    if data.task is None and not _could_be_classes(distinct, len(values)):
        raise InputError(
            f"{where} has {len(names):,} distinct values in {len(values):,} records, which does "
            'not look like classes. Set data.task = "regression" or "classes", or choose another '
            "label with data.label."
        )
    return y.astype(np.int64), tuple(names)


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
    """Each name's position in a list from the study: as spelled, else in any letter case."""
    exact = {str(value): position for position, value in enumerate(declared)}
    if len(exact) < len(declared):
        raise InputError(f"{key} lists a value twice.")
    folded = {value.casefold(): position for value, position in exact.items()}
    for name in names:
        if name.casefold() not in folded:
            raise InputError(f"{where} has the value {name!r}, which {key} does not list.")
    return np.array([exact.get(name, folded[name.casefold()]) for name in names], dtype=np.int64)


def _checked(values: NDArray[Any], where: str) -> NDArray[Any]:
    """Numbers or text with nothing missing, as [N] or as [N, several]."""
    if values.ndim not in (1, 2) or values.size == 0:
        raise InputError(
            f"{where} has shape {values.shape}, but a label is [records] or [records, outputs]. "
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
            f"{where} has {width} values a record that are not one-hot, but a record has one "
            'class. Set data.task = "multi-label" or "regression".'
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
    if (values == values[0]).all():
        raise InputError(
            f"{where} is constant: every record has {values[0]}. Choose another label with "
            "data.label."
        )
    if float(np.abs(values).max()) > FLOAT32_MAX:
        raise InputError(f"{where} has numbers too large for float32. Give it in larger units.")
    return values.reshape(len(values), -1).astype(np.float32)


def _could_be_classes(distinct: NDArray[Any], records: int) -> bool:
    count = len(distinct)
    if count <= FEW_CLASSES:
        return True
    if count > min(MOST_CLASSES, records // 2):
        return False
    # Many classes are numbered from 0 or 1 with few gaps. Ages and prices are not.
    return distinct.dtype.kind in "OTU" or bool(distinct[0] in (0, 1) and distinct[-1] < 2 * count)
