"""Writing data given from Python to a file, so that every engine reads it the same way."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.arrays import array_names
from fedcmi_flwr.data.hugging_face import Columns, partitioned, records_of
from fedcmi_flwr.data.notes import NOTES, Notes
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.generators import seeded
from fedcmi_flwr.helpers.limits import Limit, in_memory
from fedcmi_flwr.helpers.npz import check_arrays
from fedcmi_flwr.study.data_keys import DataKeys
from fedcmi_flwr.study.seeds import Purpose, integer

ACCEPTED = (
    "a pandas DataFrame, a tuple (x, y) or (x, y, client), a mapping of those arrays, a torch "
    "Dataset, a pair (Dataset, client ids), a Hugging Face Dataset, or a flwr-datasets "
    "Partitioner"
)

SAVEZ_KEYWORDS = ("file", "allow_pickle")
ITEMS = Limit(50_000_000, "items of a torch Dataset", "Pass arrays, or end the stream sooner.")

Named = dict[str, Any]  # arrays, or for "x" perhaps a DataFrame, under their names in the file


@in_memory("data", "Use fewer or smaller records.")
def save(data: object, folder: Path, keys: DataKeys, seed: int = 0) -> Path:
    """Write `data` into `folder`, as data.parquet if it is a table and else as data.npz.

    `keys` and `seed` are the study's.
    """
    if _is(data, "pandas", "DataFrame"):
        return _save_frame(data, folder, Notes())
    label, client, _ = array_names(keys)
    if len({"x", label, client, *SAVEZ_KEYWORDS}) < 3 + len(SAVEZ_KEYWORDS):
        taken = ", ".join(("x", *SAVEZ_KEYWORDS))
        raise InputError(
            f"data.label and data.client must differ from each other and from {taken}."
        )
    if taken_too := [name for name in keys.batch.values() if name in SAVEZ_KEYWORDS]:
        raise InputError(f"data.batch cannot name an array {taken_too[0]!r}. Rename it.")
    parts = _named(data, keys, integer(seed, Purpose.SOURCE))
    notes: Notes = parts.pop(NOTES, Notes())
    table = parts.pop("x") if _is(parts.get("x"), "pandas", "DataFrame") else None
    if keys.text and table is None:
        table = _text_table(parts, keys.text)
    arrays = {name: _array(part, name) for name, part in parts.items()}
    lengths = {} if table is None else {"x": len(table)}
    lengths |= {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1 or 0 in lengths.values():
        raise InputError(
            f"The arrays need one row for each record, but their lengths are {lengths}."
        )
    if table is not None:
        return _save_frame(_with_columns(table, arrays), folder, notes)
    check_arrays(sum(array.nbytes for array in arrays.values()), "data")  # before it fills a disk
    if notes != Notes():
        arrays[NOTES] = np.frombuffer(notes.model_dump_json().encode(), np.uint8)
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", **arrays)  # type: ignore[arg-type]
    return folder / "data.npz"


def _is(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: whoever holds such a value has imported its library."""
    # A user's own module may be called `datasets`.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _named(data: Any, keys: DataKeys, seed: int) -> Named:
    _, client, _ = array_names(keys)
    if _is(data, "flwr_datasets.partitioner", "Partitioner"):
        with seeded(seed), blaming("The partitioner failed"):
            return _from_hugging_face(partitioned(data, keys), keys)
    if _is(data, "datasets", "Dataset"):
        with blaming("The Hugging Face dataset cannot be read"):  # as for an image that is a bomb
            return _from_hugging_face(records_of(data, keys), keys)
    if _is(data, "torch.utils.data", "Dataset"):
        return _from_torch(data, keys, seed)
    if isinstance(data, Mapping):
        return {name: data[own] for name, own in _chosen(data, keys).items()}
    if not isinstance(data, tuple):
        raise InputError(f"data is a {type(data).__name__}, but must be {ACCEPTED}.")
    if len(data) == 2 and _is(data[0], "torch.utils.data", "Dataset"):
        without_client = keys.model_copy(update={"client": None})
        return _from_torch(data[0], without_client, seed) | {client: data[1]}
    if len(data) not in _tuple_lengths(keys):
        raise InputError(f"data is a tuple of {len(data)}, but must be (x, y) or (x, y, client).")
    return _by_position(data, keys)


def _tuple_lengths(keys: DataKeys) -> tuple[int, ...]:
    return (2, 3) if keys.has_labels else (1, 2, 3)


def _by_position(parts: Iterable[Any], keys: DataKeys) -> Named:
    """(x, y, client). The second is the label even where the task has none, and is then dropped."""
    label, client, _ = array_names(keys)
    named = dict(zip(("x", label, client), parts, strict=False))
    return {name: part for name, part in named.items() if keys.has_labels or name != label}


def _chosen(present: Collection[Any], keys: DataKeys) -> dict[str, str]:
    """For each array of the file, its name in a user's mapping.

    A Dataset's items are already the user's batches, so data.batch is also read backwards: with
    `{ img = "x" }`, "img" stands for a missing "x".
    """
    label, client, further = array_names(keys)
    stand_ins = {label if name == "y" else name: key for key, name in keys.batch.items()}
    if keys.text:
        stand_ins["x"], further = keys.text, []
    names = ["x", *further]
    if further and "x" not in present and "x" not in stand_ins:
        names = further
    names += [label] if keys.has_labels else []
    names += [client] if keys.client or client in present else []
    chosen = {name: name if name in present else stand_ins.get(name, name) for name in names}
    if absent := [name for name, own in chosen.items() if own not in present]:
        raise InputError(
            f"data has no array {absent[0]!r}, only {', '.join(map(repr, present)) or 'none'}. The "
            "inputs are 'x', or those in data.batch; data.label and data.client name the others. "
            "For a table of columns, pass a DataFrame."
        )
    return chosen


def _from_torch(dataset: Any, keys: DataKeys, seed: int) -> Named:
    if not (hasattr(dataset, "__len__") or _is(dataset, "torch.utils.data", "IterableDataset")):
        raise InputError("A torch Dataset needs a __len__, unless it is an IterableDataset.")
    with seeded(seed):
        records = list(_copies(dataset, keys))
    if not records or any(record.keys() != records[0].keys() for record in records):
        raise InputError("A torch Dataset needs items, all of them (x, y) or all (x, y, client).")
    with seeded(seed):
        # Not strict: a stream may be spent after one pass, and then cannot be checked.
        for index, (record, item) in enumerate(zip(records, _items(dataset), strict=False)):
            if _bytes(record) != _bytes(_record(item, keys)):
                raise InputError(
                    f"The torch Dataset's item {index} differs when it is read again with the same "
                    "seed, so the study could not be repeated or resumed. Have it draw from the "
                    "global generator of torch, numpy or `random` rather than one of its own, and "
                    "change nothing in place; or pass its records as arrays."
                )
    columns = {name: [record[name] for record in records] for name in records[0]}
    return {
        name: [text.tolist() for text in own] if keys.text and name == "x" else _stack(own, name)
        for name, own in columns.items()
    }


def _copies(dataset: Any, keys: DataKeys) -> Iterator[dict[str, NDArray[Any]]]:
    """Copied, in case the dataset fills one buffer again for each item."""
    with blaming("The torch Dataset failed"):
        length = 0 if _is(dataset, "torch.utils.data", "IterableDataset") else len(dataset)
    for count, item in enumerate(_items(dataset), start=1):
        record, least = _record(item, keys), max(length, count)
        ITEMS.check(least, "data")
        if not keys.text and (count == 1 or count % 16 == 0):  # texts differ in size
            check_arrays(least * sum(array.nbytes for array in record.values()), "data")
        yield {name: array.copy() for name, array in record.items()}


def _items(dataset: Any) -> Iterator[Any]:
    with blaming("The torch Dataset failed"):
        if _is(dataset, "torch.utils.data", "IterableDataset"):
            yield from dataset
            return
        for index in range(len(dataset)):
            with blaming(f"The torch Dataset failed at item {index}"):
                item = dataset[index]
            yield item


def _record(item: Any, keys: DataKeys) -> dict[str, NDArray[Any]]:
    parts = item if isinstance(item, tuple | list) else (item,)
    if isinstance(item, Mapping):
        named = {name: item[own] for name, own in _chosen(item, keys).items()}
    elif len(parts) in _tuple_lengths(keys):
        named = _by_position(parts, keys)
    else:
        raise InputError("A torch Dataset's items must be (x, y), (x, y, client) or dicts.")
    return {name: _numpy(value, name) for name, value in named.items()}


def _bytes(record: Mapping[str, NDArray[Any]]) -> list[object]:
    """What to compare of a record. As bytes, a NaN equals itself."""
    return [repr(array) if array.dtype.hasobject else array.tobytes() for array in record.values()]


def _from_hugging_face(records: Columns, keys: DataKeys) -> Named:
    """Image or array columns are the inputs. Without any, all columns are a table."""
    named, arrays = {**records.beside, NOTES: records.notes}, records.arrays
    if keys.text or not arrays:
        return {"x": records.table(), **named}
    columns, further = records.inputs.column_names, array_names(keys)[2]
    if further:
        inputs = _chosen(columns, keys.model_copy(update={"task": "unlabelled", "client": None}))
    elif len(arrays) == 1:
        inputs = {"x": arrays[0]}
    else:
        raise InputError(
            f"The Hugging Face dataset has several image or array columns: {', '.join(arrays)}. "
            "Name them in data.batch, or keep one, with `dataset.remove_columns`."
        )
    settled = {*inputs.values(), *keys.ignore, *([keys.label] if keys.label else ["y", "label"])}
    if unused := [name for name in columns if name not in settled]:
        named[NOTES] = records.notes.warning(
            f"Of the Hugging Face dataset's columns, the model gets only {[*inputs.values()]}, and "
            f"{unused} are left out. Name them in data.batch, or drop either kind with "
            "`dataset.remove_columns`."
        )

    def column(own: str) -> NDArray[Any]:
        check_arrays(len(records.inputs) * _least_bytes(records.inputs[0][own], own), "data")
        values = (record[own] for record in records.inputs.select_columns(own))
        if records.is_uint8(own):
            values = (_numpy(value, own).astype(np.uint8) for value in values)
        return _stack(values, own)

    return {name: column(own) for name, own in inputs.items()} | named


def _least_bytes(value: Any, name: str) -> int:
    """Python's numbers do not show how few bytes each will take."""
    array = _numpy(value, name)
    return array.size if isinstance(value, list) else array.nbytes


def _text_table(parts: Named, column: str) -> Any:
    """Move the texts out of `parts`. In an array, each would take the room of the longest."""
    import pandas as pd

    _refuse_masked(parts["x"], "x")
    texts = np.asarray(parts.pop("x"), dtype=object)
    if texts.ndim != 1:
        raise InputError(f"With data.text, x is one text a record, not of shape {texts.shape}.")
    return pd.DataFrame({column: texts})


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
        _refuse_deep(value, name)
        # Otherwise a palette image would give its colours' numbers instead of the colours.
        value = value.convert("L" if value.mode == "1" else "RGB")
    _refuse_masked(value, name)
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be made one array: {error}") from error


def _refuse_deep(image: Any, name: str) -> None:
    """Conversion clips 16-bit, 32-bit and float values to whole numbers up to 255."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if not (values == np.clip(values, 0, 255).round()).all():
            raise InputError(
                f"{name} is an image of mode {image.mode}, with values that 8-bit pixels cannot "
                "hold. Give each image as `np.asarray(image, np.float32)[None]`, scaled as your "
                "model needs it."
            )


def _refuse_masked(value: Any, name: str) -> None:
    """`np.asarray` drops a mask, and leaves whatever lay beneath it."""
    parts = value if isinstance(value, list | tuple) else (value,)
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise InputError(
            f"{name} has masked values. Leave those records out, or fill them in with "
            "`array.filled(value)`, or pass a DataFrame and set data.missing."
        )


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


def _dense(frame: Any) -> Any:
    """Arrow has no sparse columns."""
    import pandas as pd

    from fedcmi_flwr.data.tables.table import check_cells

    if not any(isinstance(dtype, pd.SparseDtype) for dtype in frame.dtypes):
        return frame
    check_cells(frame.size, "The DataFrame, made dense,")
    columns = (own for _, own in frame.items())
    return pd.concat(
        [
            own.sparse.to_dense() if isinstance(own.dtype, pd.SparseDtype) else own
            for own in columns
        ],
        axis=1,
    )


def _save_frame(frame: Any, folder: Path, notes: Notes) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # A named index, such as the client, is data. An unnamed one only counts rows.
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = _dense(frame.reset_index(named) if named else frame)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
        table = pa.Table.from_pandas(frame, preserve_index=False)
        metadata = {**table.schema.metadata, NOTES: notes.model_dump_json()}
        pq.write_table(table.replace_schema_metadata(metadata), folder / "data.parquet")
    except (ValueError, pa.ArrowException) as error:
        raise InputError(
            "The DataFrame needs distinct column names, and numbers or text in each column: "
            f"{'; '.join(map(str, error.args))}"
        ) from error
    return folder / "data.parquet"
