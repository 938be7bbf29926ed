"""Data given from Python as a `Dataset`. It stays in memory: no record is written to a file."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.arrays import array_names, from_arrays
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.hugging_face import is_hugging_face, read_hugging_face
from fedcmi_flwr.data.images import stack
from fedcmi_flwr.data.items import is_instance, read_items, to_array
from fedcmi_flwr.data.sources import settled
from fedcmi_flwr.data.tables.reader import read_frame
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.helpers.machine import check_memory, in_memory
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import FROM_PYTHON_ARRAYS, FROM_PYTHON_TABLE, DataKeys
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer

ACCEPTED = (
    "a pandas DataFrame, a tuple (x, y) or (x, y, client), a mapping of those arrays, a torch "
    "Dataset, a pair (Dataset, client ids), a Hugging Face Dataset or DatasetDict, or a "
    "flwr-datasets Partitioner"
)

Named = dict[str, Any]  # arrays under the study's names for them. "x" may be a DataFrame.


@in_memory("data", "Use fewer or smaller records.")
def read_data(data: object, studies: Sequence[Study]) -> tuple[str, dict[str, Dataset]]:
    """Read the `data` argument of `run`, once for each way in which a point's keys read it.

    Random transforms and partitioners follow the first point's seed.

    Returns:
        The name that stands for it in data.source, and a `Job`'s `datasets`.
    """
    distinct = {study.data.model_dump_json(): study.data for study in studies}.values()
    readings = [_read(data, keys, studies[0].seed) for keys in distinct]
    source = readings[0][0]
    return source, {
        keys.model_copy(update={"source": source}).model_dump_json(): dataset
        for keys, (_, dataset) in zip(distinct, readings, strict=True)
    }


def _read(data: object, keys: DataKeys, seed: int) -> tuple[str, Dataset]:
    named, keys, remarks = _named(data, keys, seed)
    is_table = bool(keys.text) or isinstance(named.get("x"), pd.DataFrame)
    keys = keys.model_copy(update={"source": FROM_PYTHON_TABLE if is_table else FROM_PYTHON_ARRAYS})
    if is_table:
        dataset = read_frame(*_table(named, keys), "data")
    elif keys.ignore:
        raise InputError("data.ignore has no effect on arrays, which have no columns. Remove it.")
    else:
        label = array_names(keys)[0]
        if label in named:
            named[label] = _label_rows(named[label], label, keys)
        arrays = {name: _plain(values, name, name == label) for name, values in named.items()}
        dataset = from_arrays(arrays, keys, "data")
    return keys.source, settled(replace(dataset, warnings=(*remarks, *dataset.warnings)), keys)


def _named(data: Any, keys: DataKeys, seed: int) -> tuple[Named, DataKeys, list[Remark]]:
    """Take the data out of its container. That may add to the keys, and give remarks."""
    if isinstance(data, pd.DataFrame):
        return {"x": data}, keys, []
    if is_hugging_face(data):
        with seeded(integer(seed, Purpose.SOURCE)), blaming("data: the dataset cannot be read"):
            return read_hugging_face(data, keys, seed)
    if isinstance(data, Mapping):
        return _by_name(data, keys), keys, []
    if _is_torch(data):
        named, remarks = _from_torch(data, keys, seed)
        return named, keys, remarks
    if not isinstance(data, tuple):
        raise InputError(f"data is a {type(data).__name__}, but must be {ACCEPTED}.")
    if len(data) == 2 and (_is_torch(data[0]) or is_hugging_face(data[0])):
        named, read_with, remarks = _named(data[0], keys.model_copy(update={"client": None}), seed)
        named.pop("client", None)
        named[keys.client or "client"] = data[1]
        return named, read_with.model_copy(update={"client": keys.client}), remarks
    return _by_position(data, keys), keys, []


def _is_torch(data: object) -> bool:
    return is_instance(data, "torch.utils.data", "Dataset")


def _by_position(parts: Collection[Any], keys: DataKeys) -> Named:
    """Name (x, y, client). The second is the label even without a labelled task, and then goes."""
    label, client, _ = array_names(keys)
    if len({"x", label, client}) < 3:
        raise InputError("data.label and data.client must differ from each other and from x.")
    if not (2 if keys.has_labels else 1) <= len(parts) <= 3:
        raise InputError(f"data has {len(parts)} parts, but must be (x, y) or (x, y, client).")
    named = dict(zip(("x", label, client), parts, strict=False))
    return {name: part for name, part in named.items() if keys.has_labels or name != label}


def _by_name(parts: Mapping[str, Any], keys: DataKeys) -> Named:
    """Pick from a mapping what the study uses.

    A Dataset's items are already the user's batches, so data.batch is also read backwards: with
    `{ img = "x" }`, "img" stands for a missing "x".
    """
    label, client, further = array_names(keys)
    stand_ins = {label if name == "y" else name: key for key, name in keys.batch.items()}
    if keys.text:
        stand_ins["x"], further = keys.text, []
    names = further if further and "x" not in {*parts, *stand_ins} else ["x", *further]
    if keys.has_labels:
        names.append(label)
    if keys.client or client in parts:
        names.append(client)
    chosen = {name: name if name in parts else stand_ins.get(name, name) for name in names}
    if absent := [name for name, key in chosen.items() if key not in parts]:
        raise InputError(
            f"data has no array {absent[0]!r}, only {', '.join(map(repr, parts)) or 'none'}. The "
            "inputs are 'x', or those in data.batch; data.label and data.client name the others. "
            "For a table of columns, pass a DataFrame."
        )
    return {name: parts[key] for name, key in chosen.items()}


def _from_torch(dataset: Any, keys: DataKeys, seed: int) -> tuple[Named, list[Remark]]:
    label, fields = array_names(keys)[0], partial(_item, keys=keys)
    values, remarks = read_items(dataset, fields, [label], integer(seed, Purpose.SOURCE))
    texts = {"x": [text.tolist() for text in values.pop("x")]} if keys.text else {}
    return texts | {
        name: _label_rows(arrays, name, keys) if name == label else stack(arrays, name)
        for name, arrays in values.items()
    }, remarks


def _item(item: Any, keys: DataKeys) -> Named:
    if isinstance(item, Mapping):
        return _by_name(item, keys)
    return _by_position(item if isinstance(item, tuple | list) else (item,), keys)


def _label_rows(labels: Any, name: str, keys: DataKeys) -> Any:
    """Join a list of each record's labels. For multi-label, a record may list those that it has."""
    if not isinstance(labels, list | pd.Series) or not _holds_lists(labels):
        return labels
    rows = [to_array(sorted(row) if isinstance(row, set) else row, name) for row in labels]
    is_ragged = len({row.shape for row in rows}) > 1
    if keys.task != "multi-label":
        if is_ragged and keys.task is None and all(row.ndim == 1 for row in rows):
            raise InputError(
                f'{name} lists several labels a record. Set data.task = "multi-label", or pad '
                "the lists with -100 if they have a class for each token."
            )
        return stack(rows, name)
    if not is_ragged and all(np.isin(row, (0, 1)).all() for row in rows):
        return stack(rows, name)
    if any(row.ndim != 1 for row in rows):
        raise InputError(f"{name} must be a list in every record, and may be an empty one.")
    distinct = np.unique(np.concatenate([row for row in rows if row.size]))
    return np.array([np.isin(distinct, row) for row in rows])


def _holds_lists(values: Iterable[Any]) -> bool:
    return isinstance(next(iter(values), None), list | tuple | set | np.ndarray)


def _plain(values: Any, name: str, is_label: bool) -> NDArray[Any]:
    """Convert to an array of only numbers or only text."""
    array = to_array(values, name, is_label=is_label)
    if array.ndim == 0:
        raise InputError(f"{name} is a {type(values).__name__}, but must be a dense array.")
    check_memory(array.nbytes, f"data: {name}")
    if array.dtype.kind in "biufSU":
        return array
    cells = [
        str(cell) if isinstance(cell, pd.Interval) else cell for cell in array.ravel().tolist()
    ]
    kind = str if cells and isinstance(cells[0], str) else (int, float, np.number, np.bool_)
    for index, cell in enumerate(cells):
        if not isinstance(cell, kind):
            raise InputError(
                f"{name} must be all numbers or all text, with nothing missing, but holds "
                f"{cell!r:.40} in record {index * len(array) // len(cells)}."
            )
    return np.array(cells).reshape(array.shape)


def _table(named: Named, keys: DataKeys) -> tuple[pd.DataFrame, DataKeys]:
    """Put the inputs, label and client in one DataFrame, with a column for each multi-label."""
    frame = named.pop("x")
    if not isinstance(frame, pd.DataFrame):
        is_list = isinstance(frame, list | tuple)  # an array gives each text the longest's room
        texts = np.array(frame, dtype=object) if is_list else to_array(frame, "x")
        if texts.ndim != 1:
            raise InputError(f"With data.text, x is one text a record, not of shape {texts.shape}.")
        frame = pd.DataFrame({keys.text: texts})
    # A named index, such as the client, is data. An unnamed one only counts rows.
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index).reset_index(drop=True).rename(columns=str)
    label = keys.label or ("y" if "y" in named or "y" in frame else "label")
    if isinstance(label, str) and keys.has_labels:
        if label not in named and label in frame and _holds_lists(frame[label]):
            named[label] = frame.pop(label)
        if label in named:
            named[label] = _label_rows(named[label], label, keys)
        if keys.task == "multi-label" and np.ndim(named.get(label, ())) == 2:
            flags = to_array(named.pop(label), label).T
            columns = {f"{label}[{number}]": column for number, column in enumerate(flags)}
            batch = {key: "y" if name == label else name for key, name in keys.batch.items()}
            keys = keys.model_copy(update={"label": list(columns), "batch": batch})
            named |= columns
    columns = {name: _column(values, name, frame) for name, values in named.items()}
    others = frame.drop(columns=list(columns), errors="ignore")
    return pd.concat([others, *columns.values()], axis=1), keys


def _column(values: Any, name: str, frame: pd.DataFrame) -> pd.Series:
    """Make an array a column that lines up with the frame's rows by position."""
    if not isinstance(values, pd.Series | pd.Categorical):
        values = to_array(values, name)
        values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.shape != (len(frame),):
        raise InputError(
            f"{name} has shape {values.shape}, but needs one value for each of {len(frame):,} "
            'records. For several labels a record, set data.task = "multi-label", or give x as '
            "an array."
        )
    column = pd.Series(values, name=name).reset_index(drop=True)
    if name in frame and not np.array_equal(frame[name], column):
        raise InputError(
            f"x has a column {name!r} of its own. Rename it, or choose other names with "
            "data.label and data.client."
        )
    return column
