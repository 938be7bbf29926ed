"""Hugging Face data, read as its `features` describe it."""

from collections import Counter
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.arrays import array_names
from fedcmi_flwr.data.notes import Notes
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

UNLABELLED = -1  # of a ClassLabel, as in a test split
UNTRANSFORMED = (
    "The Hugging Face dataset's `with_transform` or `set_transform` is not applied: the records "
    "are used as stored. Apply it with `dataset.map`, or remove it with `with_format(None)`."
)


@dataclass(frozen=True, eq=False)
class Columns:
    inputs: Any  # a `datasets.Dataset` without the label
    beside: dict[str, Any]  # the label and the client, under their names in the file
    notes: Notes

    @property
    def arrays(self) -> list[str]:
        """The columns of images or arrays."""
        image, first = import_module("datasets").Image, self.inputs[0]
        return [
            name
            for name, feature in self.inputs.features.items()
            if isinstance(feature, image) or isinstance(first[name], list)
        ]

    def table(self) -> Any:
        """The other columns as a DataFrame, with classes by name."""
        scalars = self.inputs.remove_columns(self.arrays)
        frame = scalars.to_pandas()
        for name, feature in scalars.features.items():
            if names := _class_names(feature):
                frame[name] = frame[name].map(dict(enumerate(names))).astype("category")
        return frame

    def is_uint8(self, column: str) -> bool:
        """Whether it is declared so: its values come as Python's integers, which do not show it."""
        feature = self.inputs.features[column]
        while hasattr(feature, "feature"):
            feature = feature.feature
        return getattr(feature, "dtype", None) == "uint8"


def partitioned(partitioner: Any, keys: DataKeys) -> Columns:
    """Each partition is a client, named by its id if the partitioner goes by one."""
    if not partitioner.is_dataset_assigned():
        raise InputError("The partitioner has no data: set `partitioner.dataset` first.")
    partitions = [partitioner.load_partition(i) for i in range(partitioner.num_partitions)]
    dataset = import_module("datasets").concatenate_datasets(
        [own.with_format(None) for own in partitions]
    )
    clients: list[Any] = list(range(len(partitions)))
    by_one = getattr(partitioner, "partition_id_to_natural_id", None)
    if by_one or hasattr(partitioner, "partition_id_to_natural_ids"):
        column = partitioner._partition_by  # it has no public name
        if by_one:
            names = dict(enumerate(_class_names(dataset.features[column])))
            clients = [names.get(by_one[number], by_one[number]) for number in clients]
        named = (*keys.ignore, *(keys.features or ()), *keys.batch.values())
        kept = (*named, _label_column(dataset, keys), keys.text or "")
        if column.casefold() not in map(str.casefold, kept):
            dataset = dataset.remove_columns(column)
    records = _stored(dataset, keys, np.repeat(clients, list(map(len, partitions))))
    return _noting_transforms(records, partitioner.dataset, *partitions)


def records_of(dataset: Any, keys: DataKeys) -> Columns:
    return _noting_transforms(_stored(dataset, keys, None), dataset)


def _noting_transforms(records: Columns, *datasets: Any) -> Columns:
    if all(own.format["type"] != "custom" for own in datasets):
        return records
    return replace(records, notes=records.notes.warning(UNTRANSFORMED))


def _stored(dataset: Any, keys: DataKeys, clients: NDArray[Any] | None) -> Columns:
    label, client, _ = array_names(keys)
    dataset = dataset.with_format(None)
    if clients is None and client in dataset.column_names:
        clients = _by_name(dataset, client)
        dataset = dataset.remove_columns(client)
    beside = {} if clients is None else {client: clients}
    if not keys.has_labels:
        return Columns(dataset, beside, Notes())
    own = _label_column(dataset, keys)
    if own not in dataset.column_names:
        raise InputError(
            f"The Hugging Face dataset has no column {own!r}. Set data.label to one of "
            f"{', '.join(dataset.column_names)}."
        )
    values, names = dataset.select_columns(own)[:][own], _class_names(dataset.features[own])
    dataset = dataset.remove_columns(own)
    if not names:
        return Columns(dataset, {label: values, **beside}, Notes())
    rows = np.flatnonzero([value not in (None, UNLABELLED) for value in values])
    if not rows.size:
        raise InputError(
            f"No record has a class in {own!r}, as in a test split. Use another split."
        )
    lost = len(values) - len(rows)
    warnings = (f"{lost:,} of {len(values):,} records have no class, and are left out.",) * bool(
        lost
    )
    y = np.array([values[row] for row in rows])
    # The study may speak of the classes by their numbers.
    declared = {str(value).casefold() for value in keys.classes or ()}
    by_name = keys.task != "regression" and (not declared or declared & {*map(str.casefold, names)})
    beside = {label: np.array(names)[y] if by_name else y} | {k: v[rows] for k, v in beside.items()}
    notes = Notes(classes=names if by_name else (), warnings=warnings)
    return Columns(dataset.select(rows) if lost else dataset, beside, notes)


def _label_column(dataset: Any, keys: DataKeys) -> str:
    label = array_names(keys)[0]
    return label if keys.label or label in dataset.column_names else "label"


def _by_name(dataset: Any, column: str) -> NDArray[Any]:
    names = dict(enumerate(_class_names(dataset.features[column])))
    return np.array([names.get(own, own) for own in dataset.select_columns(column)[:][column]])


def _class_names(feature: Any) -> tuple[str, ...]:
    """A ClassLabel's names, made distinct: ImageNet has two called "crane"."""
    names = [name.strip() for name in getattr(feature, "names", ())]
    counts = Counter(names)
    return tuple(
        name if name and counts[name] == 1 else f"{name} ({number})".strip()
        for number, name in enumerate(names)
    )
