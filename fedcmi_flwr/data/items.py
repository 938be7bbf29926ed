"""Reading a user's dataset item by item, so that its transform is applied."""

import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedcmi_flwr.data.images import pixels, stack
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.remarks import Remark

ARRAY_OVERHEAD = 200  # bytes that Python takes for each small array
RANDOM_TRANSFORM = Remark(
    "random-transform",
    "The dataset draws random numbers. Each record was drawn once, from the study's seed, and is "
    "the same in every epoch and in scoring.",
)

Record = dict[str, NDArray[Any]]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: whoever holds such a value has imported its library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_array(value: Any, name: str, *, is_label: bool = False) -> NDArray[Any]:
    """Convert a tensor, pictures, or whatever numpy takes.

    Args:
        name: For messages.
        is_label: Whether a picture is a mask, whose pixels are classes and not colours.
    """
    if is_instance(value, "torch", "Tensor"):
        # numpy has no bfloat16, and a Dataset's numbers are float32 in any case.
        is_narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_narrow else value).numpy(force=True)
    if isinstance(value, Image.Image):
        return np.asarray(value) if is_label else pixels(value, name)
    parts = value if isinstance(value, list | tuple) else (value,)
    if parts and isinstance(parts[0], Image.Image):
        return stack([to_array(part, name, is_label=is_label) for part in parts], name)
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise InputError(  # `np.asarray` would give whatever lies beneath the mask
            f"{name} has masked values. Leave those records out, or fill them in with "
            "`array.filled(value)`, or pass a DataFrame and set data.missing."
        )
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be made one array: {error}") from error


def read_items(
    dataset: Any, fields: Callable[[Any], Mapping[str, Any]], labels: Collection[str], seed: int
) -> tuple[dict[str, list[NDArray[Any]]], list[Remark]]:
    """Read every item of a torch or Hugging Face dataset, and check that it can be repeated.

    Args:
        fields: Picks an item's values, by name.
        labels: The names among those that are labels.
        seed: For the global generators, which a random transform draws from.

    Returns:
        For each name, every item's value; and a remark if the dataset drew random numbers.
    """
    import torch  # before it is seeded

    def next_draws() -> tuple[float, ...]:
        return random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002

    def copy(item: Any) -> Record:  # since a dataset may fill one buffer again for each item
        values = fields(item).items()
        return {k: to_array(value, k, is_label=k in labels).copy() for k, value in values}

    with seeded(seed):
        untouched = next_draws()
    with seeded(seed):
        records = list(_records(dataset, copy))
        remarks = [] if next_draws() == untouched else [RANDOM_TRANSFORM]
    if not records or any(record.keys() != records[0].keys() for record in records):
        raise InputError("data: the dataset needs items, and all with the same fields.")
    with seeded(seed):
        # Not strict: a stream may be spent after one pass, and then cannot be checked.
        pairs = zip(records, _records(dataset, copy), strict=False)
        for index, (first, second) in enumerate(pairs):
            if _content(first) != _content(second):
                raise InputError(
                    f"data: item {index} differs when it is read again with the same seed, so the "
                    "study could not be repeated or resumed. Have the dataset draw from the global "
                    "generator of torch, numpy or `random` rather than one of its own, and change "
                    "nothing in place; or pass its records as arrays."
                )
    return {name: [record[name] for record in records] for name in records[0]}, remarks


def _records(dataset: Any, copy: Callable[[Any], Record]) -> Iterator[Record]:
    """Yield each item's copy, and stop as soon as it shows that they cannot all fit in memory."""
    is_stream = is_instance(dataset, "torch.utils.data", "IterableDataset") or is_instance(
        dataset, "datasets", "IterableDataset"
    )
    with blaming("data: the dataset failed"):
        length = 0 if is_stream else len(dataset)
        size = 0
        for count, item in enumerate(dataset if is_stream else _by_index(dataset), start=1):
            record = copy(item)
            size += sum(ARRAY_OVERHEAD + array.nbytes for array in record.values())
            if count == 1 or count % 16 == 0:
                check_memory(size * max(length, count) // count, "data")
            yield record


def _by_index(dataset: Any) -> Iterator[Any]:
    for index in range(len(dataset)):
        with blaming(f"data: the dataset failed at item {index}"):
            item = dataset[index]
        yield item


def _content(record: Record) -> list[object]:
    """Return what to compare of a record. As bytes, a NaN equals itself."""
    return [repr(array) if array.dtype.hasobject else array.tobytes() for array in record.values()]
