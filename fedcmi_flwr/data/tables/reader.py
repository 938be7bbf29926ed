"""A table as a `Dataset`: which column plays which part, and how features are encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.batch import batch_of
from fedcmi_flwr.data.dataset import Dataset, MissingCounts
from fedcmi_flwr.data.labels import (
    FEW_CLASSES,
    declared_positions,
    encode_labels,
    no_labels,
    task_of,
)
from fedcmi_flwr.data.names import seem_missing, twin_classes, twin_clients
from fedcmi_flwr.data.tables.columns import MISSING, Column, Form, Text, decimal_mark
from fedcmi_flwr.data.tables.files import frame_columns, read_columns
from fedcmi_flwr.data.tables.findings import Reading, findings
from fedcmi_flwr.data.tables.missing import kept_records
from fedcmi_flwr.data.tables.odd_rows import check_totals, refuse_units
from fedcmi_flwr.data.tables.table import TableFile, check_cells
from fedcmi_flwr.data.tables.text import with_text
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

MOST_CATEGORIES = 100
LONGEST_NAME = 200  # numpy gives every record's client the room of the longest name

Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Roles:
    """Columns as the file spells them."""

    labels: list[str]  # several for multi-label, and none for a task without labels
    client: str | None
    text: str | None
    features: list[str]  # none beside a text
    categories: dict[str, list[str] | list[int]]

    @property
    def undeclared(self) -> list[str]:
        """The columns that may hold quantities."""
        return [*self.labels, *(name for name in self.features if name not in self.categories)]


def read_table(path: Path, data: DataKeys) -> Dataset:
    """The records of a table's file, not yet standardized."""
    dataset, readings = read_part(path, data)
    return replace(dataset, warnings=(*dataset.warnings, *findings(readings)))


def read_part(path: Path, data: DataKeys) -> tuple[Dataset, dict[str, Reading]]:
    """The records without the warnings about their columns, and what those are found from."""
    return _read(read_columns(path, data), data)


def read_frame(frame: Any, data: DataKeys, name: str) -> Dataset:
    """The records of a DataFrame, not yet standardized."""
    dataset, readings = _read(frame_columns(frame, data, name), data)
    return replace(dataset, warnings=(*dataset.warnings, *findings(readings)))


def _read(table: TableFile, data: DataKeys) -> tuple[Dataset, dict[str, Reading]]:
    roles = _roles(table, data)
    columns = _columns(table, roles, data)
    totals = _odd_rows(table, [columns[name] for name in roles.undeclared], data)
    missing: MissingCounts = ()
    losses: tuple[str, ...] = ()
    if data.missing != "refuse":
        fillable = [name for name, column in columns.items() if column.fillable]
        kept = kept_records(columns, fillable, roles.client, table.file)
        missing, losses = kept.counts, kept.warnings
        if not kept.rows.all():
            columns = {name: column.take(kept.rows) for name, column in columns.items()}
    records = len(next(iter(columns.values())).rows)
    labels = {name: columns[name] for name in roles.labels}
    y, classes, unscaled_label = _labels(labels, records, data)
    client = None if roles.client is None else _client(columns[roles.client])
    quantities = {_find(table, name, "data.quantities") for name in data.quantities}
    features: dict[str, Numbers | Text] = {}
    readings = {
        name: Reading(
            table.file,
            np.where(column.absent, np.nan, column.parsed),
            _forms(table, name, column, data),
            settled=name in quantities,
        )
        for name, column in labels.items()
        if not data.classes and data.task != "classes"
    }
    for name in roles.features:
        column = columns.pop(name)  # and with it go the copies that reading it makes
        features[name] = feature = _feature(column, roles.categories.get(name), data)
        settled = name in quantities or name in roles.categories
        readings[name] = Reading(
            table.file, feature, _forms(table, name, column, data), settled, y, client
        )
    names, x = _encode(features, len(y), table.file)
    numeric = {name: values for name, values in features.items() if not isinstance(values, Text)}
    aliases = {roles.labels[0]: "y"} if len(roles.labels) == 1 else {}
    dataset = Dataset(
        x=x,
        y=y,
        classes=classes,
        client=None if client is None else np.array(client.names)[client.codes],
        features=names,
        label=", ".join(roles.labels) or "y",
        warnings=(
            *table.warnings,
            *(
                f"Column {place} of {table.file} has no name and is left out."
                for place in table.unnamed
                if not roles.text
            ),
            *totals,
            *losses,
            *_unnamed_clients(client),
            *_question_marks(features, classes, roles, data),
            *twin_classes(classes or ()),
            *twin_clients(client.names if client else (), authors=bool(roles.text)),
            *_unasked_label(table, data),
        ),
        unscaled=numeric | unscaled_label,
        task=task_of(classes, data),
        missing=missing,
    )
    if roles.text is None:
        return replace(dataset, batch=batch_of(data, aliases)), readings
    dataset = with_text(dataset, columns[roles.text].prose(), data, table.file)
    batch = batch_of(data, {roles.text: "x", **aliases}, dataset.more)
    return replace(dataset, batch=batch), readings


def read_texts(path: Path, data: DataKeys) -> list[str]:
    """The distinct values of the column data.text."""
    table = read_columns(path, data)
    roles = _roles(table, data)
    column = _columns(table, roles, data)[roles.text or ""]
    return (column if data.missing == "refuse" else column.take(~column.absent)).prose().names


def _forms(table: TableFile, name: str, column: Column, data: DataKeys) -> frozenset[Form]:
    forms: set[Form] = set()
    if column.has_leading_zeros:
        forms.add("leading zeros")
    if name in table.categorical:
        forms.add("categorical")
    # Where a point parts thousands, a comma marks decimals, and so cannot part the cells.
    if table.separator not in (None, ",") and data.decimal is None:
        forms |= column.groupings
    return frozenset(forms)


def _odd_rows(table: TableFile, columns: list[Column], data: DataKeys) -> list[str]:
    refuse_units(table, columns)
    return check_totals(table, columns) if data.skip_rows is None else []


def _columns(table: TableFile, roles: Roles, data: DataKeys) -> dict[str, Column]:
    """The columns in use, each with what marks a missing value in it."""
    given = data.missing_values
    everywhere, by_name = ([], given) if isinstance(given, dict) else (given, {})
    own = {_find(table, name, "data.missing_values"): marks for name, marks in by_name.items()}
    decimal: str = data.decimal or "."
    if data.decimal is None and table.separator == ";":
        decimal = decimal_mark([table.columns[name] for name in roles.undeclared])

    def column(name: str, remedy: str, marks: Sequence[int | float | str]) -> Column:
        where = f"{table.file}, column {name!r}"
        marks = [*marks, *own.get(name, ())]
        fillable = data.missing == "mean" and name in roles.features
        return Column(where, table.columns[name], table.rows, decimal, remedy, marks, fillable)

    def unless(declared: Sequence[int | str] | None) -> list[int | float | str]:
        real = {str(value).casefold() for value in declared or ()}
        return [*(mark for mark in MISSING if mark not in real), *everywhere]

    columns = {
        name: column(name, "choose another label with data.label", unless(data.classes))
        for name in roles.labels
    }
    # In a name or a text, NA is a word like any other.
    if name := roles.client:
        columns[name] = column(name, "choose another column with data.client", [""])
    if name := roles.text:
        empty = [] if data.task == "next-token" else [""]
        columns[name] = column(name, "choose another column with data.text", empty)
    return columns | {
        name: column(name, "leave it out with data.ignore", unless(roles.categories.get(name)))
        for name in roles.features
    }


def _labels(
    labels: dict[str, Column], records: int, data: DataKeys
) -> tuple[NDArray[Any], tuple[str, ...] | None, dict[str, Numbers]]:
    """A `Dataset`'s `y` and `classes`, and the label's part of its `unscaled`."""
    names, columns = list(labels), list(labels.values())
    if not columns:
        return no_labels(records), None, {}
    if data.task == "multi-label":
        flags = [encode_labels(_flags(own), data, f"The label ({own.where})")[0] for own in columns]
        return np.hstack(flags), None, {}
    label = _label(columns[0], data)
    y, classes = encode_labels(_spelled(label), data, f"The label ({columns[0].where})")
    return y, classes, {} if classes or isinstance(label, Text) else {names[0]: label}


def _flags(column: Column) -> NDArray[Any]:
    if (numbers := column.numbers(if_text="write 0 and 1")) is not None:
        return numbers
    text = column.text()
    spelled = _spelled(text)
    return spelled == "true" if {*text.names} <= {"true", "false"} else spelled


def _unasked_label(table: TableFile, data: DataKeys) -> list[str]:
    if data.task != "unlabelled" or data.label or data.text or data.features is not None:
        return []
    unsettled = {"y", "label"} - {name.strip().casefold() for name in data.ignore}
    return [
        f"Column {name!r} is taken for a label, and left out. List it in data.features if it is "
        "an input, or else in data.ignore."
        for name in table.columns
        if name.casefold() in unsettled
    ]


def _find(table: TableFile, name: str, key: str) -> str:
    if (found := table.spelling.get(name.strip().casefold())) is None:
        raise InputError(f"{table.file} has no column {name!r}, which {key} names. {_has(table)}")
    return found


def _roles(table: TableFile, data: DataKeys) -> Roles:
    spelling, find = table.spelling, partial(_find, table)
    text = find(data.text, "data.text") if data.text else None
    given = [data.label] if data.label and isinstance(data.label, str) else data.label or []
    if text and not data.has_labels:
        labels = []
    elif given:
        labels = list(dict.fromkeys(find(name, "data.label") for name in given))
    else:
        labels = _default_label(table, spelling, data)
    client = find(data.client, "data.client") if data.client else spelling.get("client")
    if client in labels:
        raise InputError(f"data.label and data.client are both the column {client!r}.")
    if text is not None:
        if text in (*labels, client):
            raise InputError(f"data.text is the column {text!r}, as is data.label or data.client.")
        return Roles(labels, client, text, [], {})
    excluded = {*labels, client, *(find(name, "data.ignore") for name in data.ignore)}
    wanted = table.columns if data.features is None else data.features
    chosen = dict.fromkeys(find(name, "data.features") for name in wanted)
    features = [name for name in chosen if name not in excluded]
    if not features:
        raise InputError(
            f"{table.file} has no feature left: the label and the client never are one. Check "
            f"data.features and data.ignore. {_has(table)}"
        )
    categories = {find(name, "data.categories"): values for name, values in data.categories.items()}
    if listed := [name for name in labels if name in categories]:
        raise InputError(
            f"{listed[0]!r} is the label: list it in data.classes, not data.categories."
        )
    return Roles(labels if data.has_labels else [], client, None, features, categories)


def _default_label(table: TableFile, spelling: dict[str, str], data: DataKeys) -> list[str]:
    labels = [spelling[name] for name in ("y", "label") if name in spelling]
    if not data.has_labels:
        return labels if data.features is None else []  # to be kept out of the features
    if not labels:
        raise InputError(
            f"{table.file} has no column 'y' or 'label': name the label with data.label, or set "
            f'data.task = "{"next-token" if data.text else "unlabelled"}". {_has(table)}'
        )
    if len(labels) > 1:
        raise InputError(f"{table.file} has columns 'y' and 'label': choose one with data.label.")
    return labels


def _has(table: TableFile) -> str:
    names = [repr(name[:60]) for name in table.columns]
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    if table.header_row is None:
        return f"Its columns are {listed}."
    key = "data.separator or data.header_row" if len(names) == 1 else "data.header_row"
    key = key if table.separator else "data.sheet or data.header_row"
    return (
        f"Row {table.header_row} gives the names {listed}. If those are wrong, set {key}, "
        "or data.columns for a file without names."
    )


def _label(column: Column, data: DataKeys) -> Numbers | Text:
    if data.classes and isinstance(data.classes[0], str):
        return column.text(data.classes)
    numbers = column.numbers(if_text="list them as text in data.classes")
    return _words(column, data) if numbers is None else numbers


def _words(column: Column, data: DataKeys) -> Text:
    """Undeclared categories. Among words, ? is one more until data.missing says what to do."""
    if data.missing == "refuse" and column.marks.count("?") == 1:
        column = replace(column, marks=[mark for mark in column.marks if mark != "?"])
    return column.text()


def _question_marks(
    features: dict[str, Numbers | Text],
    classes: tuple[str, ...] | None,
    roles: Roles,
    data: DataKeys,
) -> list[str]:
    found = [
        (name, "data.categories")
        for name, feature in features.items()
        if isinstance(feature, Text) and "?" in feature.names and name not in roles.categories
    ]
    if "?" in (classes or ()) and not data.classes:
        found.append((roles.labels[0], "data.classes"))
    return [
        f"In column {name!r}, '?' counts as a value of its own. If it marks a missing one, set "
        f"data.missing. If not, list the values in {key}."
        for name, key in found
    ]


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
        f"{name!r} counts as one client. If it marks a missing value, list it for the client's "
        "column in data.missing_values."
        for name in seem_missing(client.names if client else ())
    ]


def _feature(
    column: Column, declared: list[str] | list[int] | None, data: DataKeys
) -> Numbers | Text:
    if declared is not None:
        text = column.text(declared)
        positions = declared_positions(text.names, declared, column.where, "data.categories")
        return Text([str(value) for value in declared], np.append(positions, -1)[text.codes])
    if (numbers := column.numbers(if_text="list them in data.categories")) is not None:
        return numbers
    text = _words(column, data)
    if len(text.names) > min(MOST_CATEGORIES, max(FEW_CLASSES, len(text.codes) // 2)):
        raise InputError(
            f"{column.where} has {len(text.names):,} distinct texts, such as "
            f"{text.names[0][:40]!r}: too many to one-hot encode. Leave it out with data.ignore, "
            "turn it into a number, or list its values in data.categories. If it is the text to "
            "learn from, name it in data.text."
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
            known = np.flatnonzero(feature.codes >= 0)
            x[known, start + feature.codes[known]] = 1
        else:
            x[:, start] = feature
        start += len(group)
    return names, x
