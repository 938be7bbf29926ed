"""Warnings that records may have been taken for something else.

Each names the key that settles it. None quotes a value, so a real node may pass them on.
"""

import re

import numpy as np

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.duplicates import unlikely_copies
from fedcmi_flwr.data.labels import FEW_CLASSES, is_one_hot, is_zero_or_one
from fedcmi_flwr.study.data_keys import DataKeys

TAIL = 10  # the highest value of a count is this many times rarer than the most common


def misreadings(dataset: Dataset, data: DataKeys) -> tuple[str, ...]:
    checks = (_classes_as_numbers, _numbers_as_classes, _copies)
    return tuple(filter(None, (check(dataset, data) for check in checks)))


def _classes_as_numbers(dataset: Dataset, data: DataKeys) -> str | None:
    if data.task is not None or dataset.task != "regression" or not is_zero_or_one(dataset.y):
        return None
    likeness, task = ("one-hot", "classes") if is_one_hot(dataset.y) else ("0/1", "multi-label")
    return (
        f"The label's {likeness} rows are taken for {dataset.outputs} numbers, and scored by "
        f'squared error. Set data.task = "{task}", or "regression" if that is meant.'
    )


def _numbers_as_classes(dataset: Dataset, data: DataKeys) -> str | None:
    classes = dataset.classes or ()
    if data.task or data.classes or len(classes) < 3:
        return None
    if not all(re.fullmatch(r"-?\d+", name) for name in classes):
        return None
    values, counts = np.array(classes, float), np.bincount(dataset.y)
    numbered = values.min() in (0, 1) and np.ptp(values) == len(values) - 1
    has_tail = TAIL * counts[values.argmax()] <= counts.max()
    if numbered and len(classes) <= FEW_CLASSES and not has_tail:
        return None
    return (
        f"The label {dataset.label!r} is taken for {len(classes)} classes, in no order. If it is a "
        'count or another quantity, set data.task = "regression". If not, set it to "classes".'
    )


def _copies(dataset: Dataset, data: DataKeys) -> str | None:
    if data.duplicates is not None or not (copies := unlikely_copies(dataset)):
        return None
    return (
        f"{copies:,} of {len(dataset.y):,} records repeat another. A held-out copy of a training "
        'record distorts both gaps. Set data.duplicates = "drop", or "keep" if they are separate '
        "observations."
    )
