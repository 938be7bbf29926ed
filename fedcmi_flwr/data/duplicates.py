"""Records that repeat another. A copy of a training record is no test of a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import DataKeys

LEAST_SHARE = 0.02  # fewer copies than this move a gap by less than its interval
FEWEST_INPUTS = 32  # with fewer distinct inputs than this, repeats are in the data's nature
NEAR_MISS_PARTS = 8
NEAR_MISS_RATIO = 0.1
BLOCK_BYTES = 2**24


def without_duplicates(dataset: Dataset) -> Dataset:
    """Keep the first of each set of equal records, whoever their clients are."""
    firsts, records = np.sort(_distinct(dataset)[0]), len(dataset.y)
    if len(firsts) == records:
        return dataset
    text = f"{records - len(firsts):,} of {records:,} records repeat another, and are left out."
    remarks = (*dataset.warnings, Remark("duplicates-dropped", text))
    return replace(dataset.take(firsts), warnings=remarks)


def duplicate_questions(dataset: Dataset, keys: DataKeys) -> list[Question]:
    """Ask about more copies than coincidence explains, unless data.duplicates settles it."""
    if keys.duplicates is not None or not (copies := _unlikely_copies(dataset)):
        return []
    doubt = (
        f"{copies:,} of {len(dataset.y):,} records repeat another. A held-out copy of a training "
        "record distorts both gaps. Are they copies, or separate observations?"
    )
    return [Question(doubt, (setting("duplicates", "drop"), setting("duplicates", "keep")))]


def _unlikely_copies(dataset: Dataset) -> int:
    """Count the records that repeat another, or return 0 if they are few or a coincidence.

    Coincidence also makes near misses, records that agree in all but a part of their inputs, and
    copying does not. This needs no assumption that the features are independent.
    """
    distinct, counts = _distinct(dataset)
    copies = len(dataset.y) - len(distinct)
    share = copies / len(dataset.y)
    if share < LEAST_SHARE:
        return 0
    x, y = dataset.x[distinct].reshape(len(distinct), -1), dataset.y[distinct]
    more = [array[distinct] for array in dataset.more.values()]
    if _count([x, *more]) < FEWEST_INPUTS:
        return 0
    # A part is adjacent columns, which keeps one-hot groups whole. But a short text would be all
    # in the first part, so tokens are dealt out in turn.
    columns = np.arange(x.shape[1])
    part = columns if dataset.vocabulary else columns * NEAR_MISS_PARTS // len(columns)
    part %= NEAR_MISS_PARTS
    near_misses = [
        len(distinct) - _count([x.compress(part != left_out, axis=1), y, *more])
        for left_out in np.unique(part)
    ]
    common = max(near_misses) >= NEAR_MISS_RATIO * share * len(distinct)
    # A few records may make all the repeats, as "no" to everything does in a survey.
    return 0 if common or sum(near_misses) >= (counts > 1).sum() else copies


def _distinct(dataset: Dataset) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each distinct record's first row, and how often it appears."""
    arrays = (dataset.x, dataset.y, *dataset.more.values(), *dataset.unscaled.values())
    return np.unique(_fingerprints(arrays), return_index=True, return_counts=True)[1:]


def _count(arrays: Sequence[NDArray[Any]]) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(_fingerprints(arrays)))))


def _fingerprints(arrays: Sequence[NDArray[Any]]) -> NDArray[np.int64]:
    """64 bits for each row of the arrays side by side. Only their equality means anything."""
    records, width = len(arrays[0]), sum(array[:1].nbytes for array in arrays)
    step = max(1, BLOCK_BYTES // width)
    hashes = []
    for start in range(0, records, step):
        blocks = (np.ascontiguousarray(array[start : start + step]) for array in arrays)
        rows = np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in blocks])
        as_bytes = np.ascontiguousarray(rows).view(f"V{width}").ravel().tolist()
        hashes.append(np.fromiter(map(hash, as_bytes), np.int64))
    return np.concatenate(hashes)
