"""Hugging Face datasets and flwr-datasets partitioners, read as their `features` describe them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.arrays import array_names
from fedcmi_flwr.data.images import splits_joined, stack
from fedcmi_flwr.data.items import is_instance, read_items, to_array
from fedcmi_flwr.data.questions import Question, ask, setting
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.seeds import Purpose, integer

UNLABELLED = -1  # of a ClassLabel, as in a test split


class Parts(NamedTuple):
    """The datasets that together hold the records."""

    datasets: list[Any]
    clients: list[Any] | None = None  # if each dataset is a client
    id_column: str | None = None  # the one that a partitioner goes by
    remarks: tuple[Remark, ...] = ()


def is_hugging_face(data: object) -> bool:
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return _is_partitioner(data) or any(is_instance(data, "datasets", kind) for kind in kinds)


def read_hugging_face(
    data: Any, keys: DataKeys, seed: int
) -> tuple[dict[str, Any], DataKeys, list[Remark]]:
    """Read the records with their transform applied.

    Returns:
        The arrays by name, where "x" may be a DataFrame; the keys to read them with, which have
        a ClassLabel's classes; and remarks.
    """
    parts = _parts(data, keys)
    frame, remarks = _join(parts, keys, seed)
    named: dict[str, Any] = {}
    if keys.has_labels:
        frame, labels, keys, left_out = _take_labels(frame, keys)
        named[array_names(keys)[0]] = labels
        remarks += left_out
    client = keys.client or "client"
    if keys.client or client in frame:
        named[client] = frame.pop(_find(frame, client, "data.client"))
    ignore = [name for name in keys.ignore if not _among(named, [name])]
    frame = frame.drop(columns=[_find(frame, name, "data.ignore") for name in ignore])
    keys = keys.model_copy(update={"ignore": []})
    if keys.text or not _array_columns(frame):
        return {"x": frame.drop(columns=_array_columns(frame)), **named}, keys, remarks
    inputs = _inputs(frame, parts.datasets[0], keys)
    if unused := [name for name in frame if name not in inputs.values()]:
        text = f"The model gets {', '.join(inputs.values())}, and not {', '.join(unused)}."
        remarks.append(Remark("columns-left-out", text))
    return {name: _stacked(frame[column]) for name, column in inputs.items()} | named, keys, remarks


def _is_partitioner(data: object) -> bool:
    return is_instance(data, "flwr_datasets.partitioner", "Partitioner")


def _among(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the columns that have one of these names, in any letter case."""
    wanted = {name.casefold() for name in names}
    return [column for column in columns if column.casefold() in wanted]


def _find(frame: pd.DataFrame, name: str, key: str) -> str:
    if matches := _among(frame, [name]):
        return name if name in matches else matches[0]
    raise InputError(f"{key}: the dataset has no column {name!r}, only {', '.join(frame)}.")


def _array_columns(frame: pd.DataFrame) -> list[str]:
    return [name for name in frame if isinstance(frame[name].iloc[0], np.ndarray)]


def _label_names(keys: DataKeys) -> list[str]:
    """Return the names of the columns that may hold the label."""
    return [keys.label] if isinstance(keys.label, str) else keys.label or ["y", "label"]


def _parts(data: Any, keys: DataKeys) -> Parts:
    if _is_partitioner(data):
        return _partitions(data)
    if not isinstance(data, Mapping):
        return Parts([data])
    splits, names = list(data.values()), list(map(str, data))
    if not splits:
        raise InputError("data: the DatasetDict is empty.")
    if len(splits) == 1:
        return Parts(splits)
    has_clients = keys.client or "client" in (splits[0].features or ())
    if has_clients or any("train" in name.casefold() for name in names):
        return Parts(splits, remarks=(splits_joined(names),))
    return Parts(splits, clients=names)


def _partitions(partitioner: Any) -> Parts:
    """Make each partition a client, named by its id if the partitioner goes by one."""
    if not partitioner.is_dataset_assigned():
        raise InputError("data: the partitioner has no data. Set `partitioner.dataset` first.")
    numbers = list(range(partitioner.num_partitions))
    datasets = [partitioner.load_partition(number) for number in numbers]
    if empty := [number for number in numbers if not len(datasets[number])]:
        raise InputError(f"data: partition {empty[0]} has no records. Make fewer partitions.")
    ids = getattr(partitioner, "partition_id_to_natural_id", None)
    if not ids and not hasattr(partitioner, "partition_id_to_natural_ids"):
        return Parts(datasets, numbers)
    column = vars(partitioner)["_partition_by"]  # it has no public name
    if not ids:
        return Parts(datasets, numbers, column)
    names = dict(enumerate(_class_names(datasets[0], column)))
    return Parts(datasets, [names.get(ids[number], ids[number]) for number in numbers], column)


def _join(parts: Parts, keys: DataKeys, seed: int) -> tuple[pd.DataFrame, list[Remark]]:
    """Return all records as one table, whose cells may be arrays, with a ClassLabel's names."""
    frames, remarks = [], list(parts.remarks)
    for index, dataset in enumerate(parts.datasets):
        frame, noted = _records(dataset, keys, integer(seed, Purpose.SOURCE, index))
        frames.append(frame)
        remarks += [remark for remark in noted if remark not in remarks]
    described = [
        {name: _class_names(dataset, name) for name in frame}
        for dataset, frame in zip(parts.datasets, frames, strict=True)
    ]
    if any(columns != described[0] for columns in described):
        raise InputError(
            "data: the splits differ in their columns or classes. Pass one of them, such as "
            'data["train"], or give all the same features with `cast`.'
        )
    frame = pd.concat(frames, ignore_index=True)
    if frame.empty:
        raise InputError("data: the dataset has no records.")
    for column, names in described[0].items():
        if names and _is_as_stored(frame[column], parts.datasets):
            codes = frame[column].fillna(UNLABELLED).astype(int)
            frame[column] = pd.Categorical.from_codes(codes, names)
    if parts.clients is None:
        return frame, remarks
    if keys.client in frame and keys.client != parts.id_column:
        raise InputError("The partitioner makes the clients, so remove data.client.")
    in_use = [*_label_names(keys), keys.text or "", *keys.batch.values(), *keys.ignore]
    if parts.id_column and not _among([parts.id_column], [*in_use, *(keys.features or ())]):
        frame = frame.drop(columns=parts.id_column, errors="ignore")
    frame[keys.client or "client"] = np.repeat(parts.clients, list(map(len, frames)))
    return frame, remarks


def _records(dataset: Any, keys: DataKeys, seed: int) -> tuple[pd.DataFrame, list[Remark]]:
    """Return what a dataset's items hold, and its label and client even if they do not."""
    is_stream = not is_instance(dataset, "datasets", "Dataset")
    given: dict[str, Any] = {}
    remarks: list[Remark] = []
    if is_stream or dataset.format["type"] == "custom":
        values, remarks = read_items(dataset, dict, _label_names(keys), seed)
        given = {name: _cells(arrays) for name, arrays in values.items()}
    if is_stream:
        return pd.DataFrame(given), remarks
    stored = dataset.with_format(None)
    shown = dataset.format["columns"]
    if given or dataset.format["output_all_columns"]:
        shown = [] if given else stored.column_names
    needed = [*shown, *_label_names(keys), keys.client or "client", keys.text or ""]
    columns = [name for name in _among(stored.column_names, needed) if name not in given]
    scalars = [name for name in columns if _is_scalar(stored.features[name])]
    frame = stored.select_columns(scalars).to_pandas() if scalars else pd.DataFrame()
    for name in columns:
        if name not in scalars:
            given[name] = _cells(_arrays(stored, name, keys))
    return pd.concat([frame, pd.DataFrame(given)], axis=1), remarks


def _is_scalar(feature: Any) -> bool:
    return is_instance(feature, "datasets", "Value") or hasattr(feature, "names")


def _arrays(stored: Any, column: str, keys: DataKeys) -> list[NDArray[Any]]:
    """Decode a column of images or lists. One that is not used stays undecoded, as empty arrays."""
    is_label = bool(_among([column], _label_names(keys)))
    if _among([column], keys.ignore) or (keys.text and not is_label):
        return [np.empty(0)] * len(stored)
    feature = stored.features[column]
    while hasattr(feature, "feature"):
        feature = feature.feature
    is_uint8 = getattr(feature, "dtype", None) == "uint8"  # Python's integers do not show it
    arrays: list[NDArray[Any]] = []
    for record in stored.select_columns(column):
        array = to_array(record[column], column, is_label=is_label)
        if hasattr(feature, "names") and is_label and keys.task == "multi-label":
            array = np.isin(np.arange(len(feature.names)), array)
        arrays.append(array.astype(np.uint8) if is_uint8 else array)
        if len(arrays) == 1:
            check_memory(len(stored) * arrays[0].nbytes, "data")
    return arrays


def _cells(arrays: list[NDArray[Any]]) -> pd.Series:
    cells = [array if array.ndim else array.item() for array in arrays]
    return pd.Series(cells, dtype=object).infer_objects()


def _class_names(dataset: Any, column: str) -> list[str]:
    """Return a ClassLabel's names, made distinct: ImageNet has two called "crane"."""
    names = [name.strip() for name in getattr((dataset.features or {}).get(column), "names", ())]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} ({number})".strip()
        for number, name in enumerate(names)
    ]


def _is_as_stored(column: pd.Series, datasets: list[Any]) -> bool:
    """Tell whether a ClassLabel's names still hold, which they do not if a transform changed it."""
    if not any(getattr(part, "format", {}).get("type") == "custom" for part in datasets):
        return True
    parts = [part.with_format(None).select_columns(column.name).to_pandas() for part in datasets]
    stored = pd.concat(parts, ignore_index=True)[column.name]
    return column.dtype.kind in "iuf" and stored.astype(float).equals(column.astype(float))


def _take_labels(
    frame: pd.DataFrame, keys: DataKeys
) -> tuple[pd.DataFrame, Any, DataKeys, list[Remark]]:
    """Split off the labels. A ClassLabel keeps its order, and records without a class go."""
    if isinstance(keys.label, list):
        columns = [_find(frame, name, "data.label") for name in keys.label]
        flags = np.column_stack([_stacked(frame[column]) for column in columns])
        return frame.drop(columns=columns), flags, keys.model_copy(update={"label": None}), []
    column = _find(frame, keys.label or ("y" if "y" in frame else "label"), "data.label")
    labels, keys = frame.pop(column), keys.model_copy(update={"label": keys.label or column})
    if not isinstance(labels.dtype, pd.CategoricalDtype):
        return frame, labels, keys, []
    if (lost := labels.isna().sum()) == len(labels):
        raise InputError(f"No record has a class in {column!r}, as in a test split. Use another.")
    text = f"{lost:,} of {len(labels):,} records have no class, and are left out."
    remarks = [Remark("unlabelled-records", text)] if lost else []
    frame, labels, names = frame[labels.notna()], labels.dropna(), list(labels.cat.categories)
    # The study may speak of the classes by their numbers.
    by_number = keys.classes and not _among(names, map(str, keys.classes))
    if by_number or keys.task in ("regression", "multi-label"):
        return frame, _stacked(labels), keys, remarks
    return frame, labels, keys.model_copy(update={"classes": keys.classes or names}), remarks


def _inputs(frame: pd.DataFrame, dataset: Any, keys: DataKeys) -> dict[str, str]:
    """Return the column behind each of the model's inputs, where some columns hold arrays."""
    further = {name: _find(frame, name, "data.batch") for name in array_names(keys)[2]}
    if further and "x" not in keys.batch.values():
        return further
    arrays = [name for name in _array_columns(frame) if name not in further.values()]
    if not arrays:
        raise InputError('data.batch names "x", but no image or array column is left for it.')
    features = dataset.features or {}
    images = [name for name in arrays if is_instance(features.get(name), "datasets", "Image")]
    if len(arrays) == len(images) + 1 and not features.keys() >= set(arrays):
        arrays = [name for name in arrays if name not in images]  # a transform made it of them
    rivals = [name for name in arrays if keys.batch.get(name) == "x"] or arrays
    if keys.has_labels and not keys.batch and frame[rivals[0]].iloc[0].ndim == 1:
        rivals = [*rivals, *frame.select_dtypes(["number", "bool"])]  # they may belong to a vector
    if len(rivals) > 1:
        ask([_which_input(frame[rivals])], keys)
    return {"x": rivals[0]} | further


def _which_input(rivals: pd.DataFrame) -> Question:
    doubt = f"The model's input may be any of the columns {', '.join(rivals)}, or all of them."
    arrays = _array_columns(rivals)
    alone = [setting("ignore", [other for other in rivals if other != name]) for name in arrays]
    together = setting("batch", {name: name for name in rivals} | {"labels": "y"})
    if all(np.asarray(cell).dtype == np.int64 for cell in rivals.iloc[0]):  # a tokenizer's
        return Question(doubt, (together | setting("inputs", "raw"), *alone))
    return Question(doubt, (*alone, together))


def _stacked(column: pd.Series) -> NDArray[Any]:
    """Join a column's cells into one array, with a ClassLabel's numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.codes.to_numpy(np.int64)
    return stack([np.asarray(cell) for cell in column], column.name)
