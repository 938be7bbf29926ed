"""Counts, selects and hashes the records in the containers that apps keep their data in.

These are arrays, tensors, data frames, lists, datasets, torch's loaders, XGBoost's matrices, and
tuples or dicts of columns. They are known by the names of their classes, so nothing is imported.
"""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.helpers.global_state import reseed

Rows = NDArray[np.int64]
_PLAIN_SAMPLERS = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler")


def count_records(data: Any) -> int | None:
    """Return how many records a container has, or None if it is no container that is known."""
    if isinstance(data, Mapping | tuple):
        counts = set(map(count_records, _columns(data)))
        return counts.pop() if len(counts) == 1 else None
    if _is(data, "DataLoader"):
        is_plain = data.batch_size and type(data.sampler).__name__ in _PLAIN_SAMPLERS
        return len(_dataset_of(data)) if is_plain else None
    if _is(data, "DMatrix"):
        return data.num_row()
    if isinstance(data, list) or (_is(data, "Dataset") and not _is(data, "IterableDataset")):
        return len(data)
    shape: Any = getattr(data, "shape", ())
    return shape[0] if len(shape) else None


def form_of(data: Any) -> object:
    """Return what a client's training and test containers have in common."""
    if isinstance(data, Mapping | tuple):
        return [form_of(column) for column in _columns(data)]
    for kind in ("DataLoader", "DMatrix", "Dataset", "list"):
        if _is(data, kind):
            return kind
    return tuple(data.shape[1:])


def select_records(data: Any, rows: Rows, like: Any) -> Any:
    """Return a new container of some rows, which is batched and transformed as `like` is."""
    if isinstance(data, Mapping):
        return {name: select_records(data[name], rows, like[name]) for name in data}
    if isinstance(data, tuple):
        return tuple(select_records(a, rows, b) for a, b in zip(data, like, strict=True))
    if _is(data, "DataLoader"):
        return sys.modules["torch.utils.data"].DataLoader(
            select_records(_dataset_of(data), rows, like.dataset),
            batch_size=like.batch_size,
            shuffle=not _is(like.sampler, "SequentialSampler"),
            collate_fn=like.collate_fn,
            drop_last=like.drop_last and len(rows) >= like.batch_size,
        )
    if _is(data, "DMatrix"):
        return data.slice(rows)
    if _is_hugging_face(data):
        selected = data.select(rows, keep_in_memory=True)
        if _is_hugging_face(like):
            form = dict(like.format)
            selected.set_format(**form.pop("format_kwargs"), **form)
        return selected
    if _is(data, "Dataset"):
        return sys.modules["torch.utils.data"].Subset(data, rows.tolist())
    if isinstance(data, list):
        return [data[row] for row in rows]
    if type(data).__module__ == "mlx.core":  # it takes no NumPy array as an index
        return data[rows.tolist()]
    return data.iloc[rows] if hasattr(data, "iloc") else data[rows]


def record_digests(data: Any, seed: int = 0) -> list[bytes]:
    """Hash each record. A random transform draws the same numbers for every record."""
    return [hashlib.sha256(_as_bytes(record)).digest()[:12] for record in _records(data, seed)]


def _records(data: Any, seed: int) -> Iterator[Any]:
    if isinstance(data, Mapping | tuple):
        yield from zip(*(_records(column, seed) for column in _columns(data)), strict=True)
    elif _is(data, "DataLoader"):
        yield from _records(_dataset_of(data), seed)
    elif _is(data, "DMatrix"):
        yield from _records((data.get_data(), data.get_label().reshape(data.num_row(), -1)), seed)
    elif _is(data, "Dataset"):
        for row in range(len(data)):
            reseed(seed)
            yield data[row]
    else:
        yield from data.to_numpy() if hasattr(data, "iloc") else data


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, Mapping | tuple | list):
        return b"|".join(map(_as_bytes, _columns(value)))
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value).encode()
    if hasattr(value, "to_dict"):  # such as a graph
        return _as_bytes(value.to_dict())
    if hasattr(value, "tocsr"):
        return _as_bytes((value.tocsr().indices, value.data))
    array = np.asarray(value.detach().cpu() if _is(value, "Tensor") else value)
    if array.dtype != object:
        return array.tobytes()
    return repr(array.tolist()).encode()


def _columns(data: Any) -> list[Any]:
    return list(data.values() if isinstance(data, Mapping) else data)


def _dataset_of(loader: Any) -> Any:
    if _is(loader.sampler, "SubsetRandomSampler"):
        return select_records(loader.dataset, np.asarray(loader.sampler.indices), loader.dataset)
    return loader.dataset


def _is_hugging_face(data: Any) -> bool:
    return _is(data, "Dataset") and hasattr(data, "set_format")


def _is(value: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)
