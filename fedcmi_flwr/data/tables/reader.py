"""A table as a `Dataset`: which column plays which part, and how features are encoded."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.labels import FEW_CLASSES, declared_positions, encode_labels
from fedcmi_flwr.data.tables.columns import MISSING, Column, Text
from fedcmi_flwr.data.tables.files import TableFile, check_cells, read_columns
from fedcmi_flwr.data.tables.suspects import spelled_alike, suspicion
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

MOST_CATEGORIES = 100
LONGEST_NAME = 200  # numpy gives every record's client the room of the longest name

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Roles:
    """Columns as the file spells them."""

    label: str
    client: str | None
    features: list[str]
    categories: dict[str, list[str] | list[int]]


def read_table(path: Path, data: DataKeys) -> Dataset:
    """The records of a .csv, .tsv, .txt or .parquet file, not yet standardized."""
    table = read_columns(path, data)
    roles = _roles(table, data)

    def column(name: str, remedy: str) -> Column:
        where = f"{table.file}, column {name!r}"
        return Column(where, table.columns[name], table.rows, data.decimal, remedy)

    label_column = column(roles.label, "choose another label with data.label")
    label = _label(label_column, data)
    y, classes = encode_labels(_spelled(label), data, f"The label ({label_column.where})")
    client = None
    if roles.client is not None:
        client = _client(column(roles.client, "choose another column with data.client"))
    features = {
        name: _feature(column(name, "leave it out with data.ignore"), roles.categories.get(name))
        for name in roles.features
    }
    names, x = _encode(features, len(y), table.file)
    scalable = {**features, roles.label: label} if classes is None else features
    suspicions = (suspicion(name, feature, y, client) for name, feature in features.items())
    return Dataset(
        x=x,
        y=y,
        classes=classes,
        task="regression" if classes is None else "classes",
        client=None if client is None else np.array(client.names)[client.codes],
        features=names,
        label=roles.label,
        warnings=(
            *table.warnings,
            *_unnamed_clients(client),
            *_twin_classes(classes),
            *filter(None, suspicions),
        ),
        unscaled={
            name: values for name, values in scalable.items() if not isinstance(values, Text)
        },
    )


def _twin_classes(classes: tuple[str, ...] | None) -> list[str]:
    twins = spelled_alike(list(classes or ()))
    return [f"The labels {twins[0]!r} and {twins[1]!r} count as two classes."] if twins else []


def _roles(table: TableFile, data: DataKeys) -> Roles:
    spelling = {name.casefold(): name for name in table.columns}

    def find(name: str, key: str) -> str:
        if (found := spelling.get(name.strip().casefold())) is None:
            raise InputError(
                f"{table.file} has no column {name!r}, which {key} names. {_has(table)}"
            )
        return found

    default_label = spelling.get("y") or spelling.get("label")
    label = find(data.label, "data.label") if data.label else default_label
    if label is None:
        raise InputError(
            f"{table.file} has no column 'y' or 'label': name the label with data.label. "
            f"{_has(table)}"
        )
    if not data.label and {"y", "label"} <= spelling.keys():
        raise InputError(f"{table.file} has columns 'y' and 'label': choose one with data.label.")
    client = find(data.client, "data.client") if data.client else spelling.get("client")
    if client == label:
        raise InputError(f"data.label and data.client are both the column {label!r}.")
    excluded = {label, client, *(find(name, "data.ignore") for name in data.ignore)}
    wanted = table.columns if data.features is None else data.features
    chosen = dict.fromkeys(find(name, "data.features") for name in wanted)
    features = [name for name in chosen if name not in excluded]
    if not features:
        raise InputError(
            f"{table.file} has no feature left: the label and the client never are one. Check "
            f"data.features and data.ignore. {_has(table)}"
        )
    categories = {find(name, "data.categories"): values for name, values in data.categories.items()}
    if label in categories:
        raise InputError(f"{label!r} is the label: list it in data.classes, not data.categories.")
    return Roles(label, client, features, categories)


def _has(table: TableFile) -> str:
    names = [repr(name[:60]) for name in table.columns]
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    if table.header_row is None:
        return f"Its columns are {listed}."
    key = "data.separator or data.header_row" if len(names) == 1 else "data.header_row"
    return f"Row {table.header_row} gives the names {listed}. If those are wrong, set {key}."


def _label(column: Column, data: DataKeys) -> Numbers | Text:
    if data.classes and isinstance(data.classes[0], str):
        return column.text(data.classes)
    numbers = column.numbers(if_text="list them as text in data.classes")
    return column.text() if numbers is None else numbers


def _spelled(values: Numbers | Text) -> NDArray[np.float64 | np.object_]:
    if isinstance(values, Text):
        return np.array(values.names, dtype=object)[values.codes]
    return values


def _client(column: Column) -> Text:
    client = column.identifiers()
    if max(map(len, client.names)) > LONGEST_NAME:
        raise InputError(
            f"{column.where} has a client name of more than {LONGEST_NAME} characters. Shorten "
            "it, or choose another column with data.client."
        )
    return client


def _unnamed_clients(client: Text | None) -> list[str]:
    return [
        f"{name!r} counts as one client. If it marks a missing value, remove those rows."
        for name in (client.names if client else ())
        if name.casefold() in MISSING
    ]


def _feature(column: Column, declared: list[str] | list[int] | None) -> Numbers | Text:
    if declared is not None:
        text = column.text(declared)
        positions = declared_positions(text.names, declared, column.where, "data.categories")
        return Text([str(value) for value in declared], positions[text.codes])
    if (numbers := column.numbers(if_text="list them in data.categories")) is not None:
        return numbers
    text = column.text()
    if len(text.names) > min(MOST_CATEGORIES, max(FEW_CLASSES, len(text.codes) // 2)):
        raise InputError(
            f"{column.where} has {len(text.names):,} distinct texts, such as "
            f"{text.names[0][:40]!r}: too many to one-hot encode. Leave it out with data.ignore, "
            "turn it into a number, or list its values in data.categories."
        )
    return text


def _encode(
    features: dict[str, Numbers | Text], records: int, file: str
) -> tuple[tuple[str, ...], NDArray[np.float32]]:
    """The names of x's columns, and x: one column for a number, one for each value of a text."""
    groups = [
        [f"{name}={value}" for value in feature.names] if isinstance(feature, Text) else [name]
        for name, feature in features.items()
    ]
    names = tuple(name for group in groups for name in group)
    check_cells(records * len(names), f"{file}, one-hot encoded (data.ignore leaves columns out),")
    x = np.zeros((records, len(names)), np.float32)
    start = 0
    for group, feature in zip(groups, features.values(), strict=True):
        if isinstance(feature, Text):
            x[np.arange(records), start + feature.codes] = 1
        else:
            x[:, start] = feature
        start += len(group)
    return names, x
