"""Where records come from: built-in data sets, files, and folders with a file for each client."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data import builtin
from fedcmi_flwr.data.dataset import Dataset, Schema
from fedcmi_flwr.data.labels import encode_labels
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.npz import read_npz
from fedcmi_flwr.study.data_keys import BUILT_IN_SOURCES, DataKeys

TABLES = (".csv", ".tsv", ".txt", ".parquet")


def load_dataset(data: DataKeys) -> Dataset:
    """The records that `data.source` names. Tables come back unscaled."""
    if data.source in BUILT_IN_SOURCES:
        return builtin.load(data)
    path = Path(data.source)
    return _read_folder(path, data) if path.is_dir() else read_file(path, data)


def read_file(path: Path, data: DataKeys) -> Dataset:
    if not path.is_file():
        names = ", ".join(BUILT_IN_SOURCES)
        raise InputError(f"data.source: {path} does not exist. Built-in sources are {names}.")
    if path.suffix.lower() == ".npz":
        return _read_arrays(path, data)
    if path.suffix.lower() in TABLES:
        from fedcmi_flwr.data.tables.reader import read_table

        return read_table(path, data)
    raise InputError(f"data.source: {path} is none of .npz, {', '.join(TABLES)}")


def data_files(folder: Path) -> list[Path]:
    files = sorted(f for f in folder.glob("[!.]*") if f.suffix.lower() in (".npz", *TABLES))
    if not files:
        raise InputError(f"data.source: {folder} holds no data files")
    if len({file.stem for file in files}) < len(files):
        raise InputError(f"data.source: two files in {folder} have one name, and so one client")
    return files


def _read_folder(folder: Path, data: DataKeys) -> Dataset:
    """One client for each file, named after it, as real nodes would hold them."""
    files = data_files(folder)
    parts = [read_file(file, data) for file in files]
    for file, part in zip(files, parts, strict=True):
        if difference := Schema.of(parts[0]).difference(Schema.of(part)):
            raise InputError(f"{file} does not match {files[0].name}: {difference}")
    return replace(
        parts[0],
        x=np.concatenate([part.x for part in parts]),
        y=np.concatenate([part.y for part in parts]),
        client=np.repeat([file.stem for file in files], [len(part.y) for part in parts]),
        unscaled={c: np.concatenate([p.unscaled[c] for p in parts]) for c in parts[0].unscaled},
        warnings=tuple(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )


def _read_arrays(path: Path, data: DataKeys) -> Dataset:
    label, client = data.label or "y", data.client or "client"
    arrays, stored = read_npz(path, ["x", label, client])
    if missing := [name for name in ("x", label, data.client) if name and name not in arrays]:
        raise InputError(
            f"{path} has no array {missing[0]}, only {', '.join(stored)}. The inputs are x; "
            "data.label and data.client name the others."
        )
    x = arrays["x"]
    if x.ndim < 2 or x.size == 0 or x.dtype.kind not in "biuf":
        raise InputError(
            f"{path}: x must be numbers shaped (records, ...), not {x.dtype} {x.shape}"
        )
    for name in (label, client):
        if name in arrays and arrays[name].shape[:1] != x.shape[:1]:
            raise InputError(f"{path}: x has {len(x)} records, but {name} is {arrays[name].shape}")
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
        broken = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(axis=1))
        if broken.size:
            raise InputError(f"{path}: x has NaN or infinity, first in record {broken[0]}")
    x, image_shape = builtin.as_images(x)
    y, classes = encode_labels(arrays[label], data, f"{path}: {label}")
    names = _client_names(arrays[client], f"{path}: {client}") if client in arrays else None
    return Dataset(
        x,
        y,
        classes,
        client=names,
        label=label,
        image_shape=image_shape,
        task="regression" if classes is None else "classes",
        pixels=x.dtype == np.uint8,
    )


def _client_names(values: NDArray[Any], where: str) -> NDArray[np.str_]:
    if values.size != len(values):
        raise InputError(f"{where} must hold one id a record, not {values.shape}")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{where} has NaN, so some records have no client")
    return values.ravel().astype(str)
