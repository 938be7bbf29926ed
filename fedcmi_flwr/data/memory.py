"""Writing data given from Python to a file, so that every engine reads it the same way."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError

ACCEPTED = (
    "a pandas DataFrame, a tuple (x, y) or (x, y, client), a mapping of those arrays, a torch "
    "Dataset, a pair (Dataset, client ids), or a flwr-datasets Partitioner"
)

SAVEZ_KEYWORDS = ("file", "allow_pickle")


def save(data: object, folder: Path, *, label: str | None, client: str | None) -> Path:
    """Write `data` into `folder`, as data.parquet if it is a table and else as data.npz.

    `label` and `client` are the study's data.label and data.client.
    """
    if _is(data, "pandas", "DataFrame"):
        return _save_frame(data, folder)
    parts = _parts(data, label, client)
    names = ("x", label or "y", client or "client")[: len(parts)]
    if len({*names, *SAVEZ_KEYWORDS}) < len(names) + len(SAVEZ_KEYWORDS):
        taken = ", ".join(("x", *SAVEZ_KEYWORDS))
        raise InputError(
            f"data.label and data.client must differ from each other and from {taken}."
        )
    table = parts[0] if _is(parts[0], "pandas", "DataFrame") else None
    given = list(zip(names, parts, strict=True))[table is not None :]
    arrays = {name: _array(part, name) for name, part in given}
    lengths = {name: len(part) for name, part in zip(names, parts, strict=True)}
    if len(set(lengths.values())) > 1 or lengths["x"] == 0:
        raise InputError(
            f"The arrays need one row for each record, but their lengths are {lengths}."
        )
    if table is not None:
        return _save_frame(_with_columns(table, arrays), folder)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", **arrays)  # type: ignore[arg-type]
    return folder / "data.npz"


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: whoever holds such a value has imported its library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _parts(data: Any, label: str | None, client: str | None) -> Sequence[Any]:
    """(x, y) or (x, y, client), whatever held them."""
    if _is(data, "flwr_datasets.partitioner", "Partitioner"):
        return _from_partitioner(data, label)
    if _is(data, "torch.utils.data", "Dataset"):
        return _from_torch(data)
    if isinstance(data, Mapping):
        return _from_mapping(data, label, client)
    if not isinstance(data, tuple):
        raise InputError(f"data is a {type(data).__name__}, but must be {ACCEPTED}.")
    if len(data) == 2 and _is(data[0], "torch.utils.data", "Dataset"):
        return (*_from_torch(data[0])[:2], data[1])
    if len(data) not in (2, 3):
        raise InputError(f"data is a tuple of {len(data)}, but must be (x, y) or (x, y, client).")
    return data


def _from_mapping(data: Mapping[Any, Any], label: str | None, client: str | None) -> list[Any]:
    names = ["x", label or "y"]
    if client or "client" in data:
        names.append(client or "client")
    if absent := [name for name in names if name not in data]:
        raise InputError(
            f"data has no array {absent[0]!r}, only {', '.join(map(repr, data)) or 'none'}. The "
            "inputs are 'x', and data.label and data.client name the others. For a table of "
            "columns, pass a DataFrame."
        )
    return [data[name] for name in names]


def _from_torch(dataset: Any) -> list[NDArray[Any]]:
    if _is(dataset, "torch.utils.data", "IterableDataset"):
        items = list(dataset)
    elif hasattr(dataset, "__len__"):
        items = [dataset[index] for index in range(len(dataset))]
    else:
        raise InputError("A torch Dataset needs a __len__, unless it is an IterableDataset.")
    lengths = {len(item) if isinstance(item, tuple | list) else None for item in items}
    if lengths not in ({2}, {3}):
        raise InputError("A torch Dataset needs items, all of them (x, y) or all (x, y, client).")
    parts = zip(("x", "y", "client"), zip(*items, strict=True), strict=False)
    return [_stack(values, name) for name, values in parts]


def _from_partitioner(partitioner: Any, label: str | None) -> tuple[Any, Any, Any]:
    """Each partition is a client. One image or array column is x; without one, all are a table."""
    datasets = import_module("datasets")  # Hugging Face's, which comes with flwr-datasets
    if not partitioner.is_dataset_assigned():
        raise InputError("The partitioner has no data: set `partitioner.dataset` first.")
    partitions = [partitioner.load_partition(i) for i in range(partitioner.num_partitions)]
    client = np.repeat(np.arange(len(partitions)), [len(partition) for partition in partitions])
    records = datasets.concatenate_datasets(partitions).with_format(None)
    columns = records.column_names
    label = label or ("y" if "y" in columns else "label")
    if label not in columns:
        raise InputError(
            f"The partitioner's dataset has no column {label!r}. Set data.label to one of "
            f"{', '.join(columns)}."
        )
    y = records.select_columns(label)[:][label]
    records = records.remove_columns(label)
    inputs = [
        name
        for name, feature in records.features.items()
        if isinstance(feature, datasets.Image) or isinstance(records[0][name], list)
    ]
    if not inputs:
        return records.to_pandas(), y, client
    if len(inputs) > 1:
        raise InputError(
            f"The partitioner's dataset has several image or array columns: {', '.join(inputs)}. "
            "Keep one, with `dataset.remove_columns`."
        )
    values = (record[inputs[0]] for record in records.select_columns(inputs))
    return _stack(values, inputs[0]), y, client


def _stack(values: Iterable[Any], name: str) -> NDArray[Any]:
    arrays = [_numpy(value, name) for value in values]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"{name} has shape {array.shape} in record {index}, but {arrays[0].shape} in "
                "record 0. Resize, convert or pad the records to one shape."
            )
    return np.stack(arrays)


def _numpy(value: Any, name: str) -> NDArray[Any]:
    if _is(value, "torch", "Tensor"):
        # numpy has no bfloat16, and a Dataset's numbers are float32 in any case.
        narrow = value.is_floating_point() and value.element_size() < 4
        return (value.float() if narrow else value).numpy(force=True)
    if _is(value, "PIL.Image", "Image") and value.mode not in ("L", "RGB"):
        # Otherwise a palette image would give its colours' numbers instead of the colours.
        value = value.convert("L" if value.mode == "1" else "RGB")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be made one array: {error}") from error


def _array(value: Any, name: str) -> NDArray[Any]:
    """An array of numbers or text: any other kind could be saved only by pickling it."""
    array = _numpy(value, name)
    if array.ndim == 0:
        raise InputError(f"{name} is a {type(value).__name__}, but must be a dense array.")
    if array.dtype.kind in "biufSU":
        return array
    items = array.ravel().tolist()
    kind = str if items and isinstance(items[0], str) else (int, float, np.number)
    for index, item in enumerate(items):
        if not isinstance(item, kind):
            raise InputError(
                f"{name} must be all numbers or all text, with nothing missing, but holds "
                f"{item!r:.40} in record {index * len(array) // len(items)}."
            )
    return np.array(items).reshape(array.shape)


def _with_columns(frame: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    for name, array in arrays.items():
        if array.size != len(frame):
            raise InputError(f"{name} has shape {array.shape}. For that, give x as an array too.")
        if name in frame and not np.array_equal(frame[name], array.ravel()):
            raise InputError(
                f"x has a column {name!r} of its own. Rename it, or choose other names with "
                "data.label and data.client."
            )
    return frame.assign(**{name: array.ravel() for name, array in arrays.items()})


def _save_frame(frame: Any, folder: Path) -> Path:
    import pyarrow as pa

    # A named index, such as the client, is data. An unnamed one only counts rows.
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    folder.mkdir(parents=True, exist_ok=True)
    try:
        frame.set_axis(list(map(str, frame.columns)), axis=1).to_parquet(
            folder / "data.parquet", index=False
        )
    except (ValueError, pa.ArrowException) as error:
        raise InputError(
            "The DataFrame needs distinct column names, and numbers or text in each column: "
            f"{'; '.join(map(str, error.args))}"
        ) from error
    return folder / "data.parquet"
