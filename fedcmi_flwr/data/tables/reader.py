"""Tables as a `Dataset`. A folder's files are joined first, and then read as one table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.data.batch import batch_of
from fedcmi_flwr.data.dataset import Column, Dataset, StoredLabel
from fedcmi_flwr.data.folders import folder_clients
from fedcmi_flwr.data.labels import (
    ArrayLabels,
    class_values,
    encode_labels,
    label_questions,
    no_labels,
    task_of,
)
from fedcmi_flwr.data.names import client_names
from fedcmi_flwr.data.questions import Question, ask, setting
from fedcmi_flwr.data.tables import doubts
from fedcmi_flwr.data.tables.cells import TEXT, Flags, Values, as_numbers, as_text
from fedcmi_flwr.data.tables.censoring import censoring_questions
from fedcmi_flwr.data.tables.columns import ColumnReader
from fedcmi_flwr.data.tables.decimals import with_decimal_points
from fedcmi_flwr.data.tables.files import frame_table, read_file
from fedcmi_flwr.data.tables.groups import grouping
from fedcmi_flwr.data.tables.missing import kept_records
from fedcmi_flwr.data.tables.roles import roles_in, unused_label_questions
from fedcmi_flwr.data.tables.schema import encode
from fedcmi_flwr.data.tables.summary import summarize
from fedcmi_flwr.data.tables.table import UNNAMED, Table, folded, listed
from fedcmi_flwr.data.tables.text import with_text
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study.data_keys import DataKeys

EDGE_ROWS = 25  # at each end of a file, to judge its first and last row by
FLAGS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}


def read_table(path: Path, keys: DataKeys) -> Dataset:
    """Return the records of a table's file, not yet standardized."""
    return _read([read_file(path, path.name, keys)], keys)


def read_frame(frame: pd.DataFrame, keys: DataKeys, name: str) -> Dataset:
    """Return the records of a DataFrame, which messages call `name`."""
    return _read([frame_table(frame, name, keys)], keys)


def read_tables(folder: Path, files: Mapping[Path, str], keys: DataKeys) -> Dataset:
    """Return the records of a folder's tables, given each file's client."""
    tables = []
    for path in files:
        name = path.relative_to(folder).as_posix()
        try:
            tables.append(read_file(path, name, keys))
        except InputError as error:
            raise InputError(f"{error} data.skip_files leaves a file out.") from error
    return _read(tables, keys, list(files.values()))


def _read(tables: list[Table], keys: DataKeys, file_clients: Sequence[str] = ()) -> Dataset:
    questions = [question for table in tables for question in table.questions]
    try:
        header = _header_of(tables)
        questions += unused_label_questions(header, keys)
        reader = ColumnReader(roles_in(header, keys), keys, questions)
        questions += censoring_questions(tables[0], reader.roles, keys)
        tables = [_records_of(table, reader) for table in tables]
        return _dataset(tables, reader, file_clients)
    except InputError as error:
        if questions:  # one of them may be its cause
            ask([*questions, Question(str(error))], keys)
        raise


def _header_of(tables: Sequence[Table]) -> Table:
    """Return a table with every column that any of them has."""
    names: dict[str, str] = {}
    for table in tables:
        for name in table.frame.columns:
            names.setdefault(folded(name), name)
    return replace(tables[0], frame=pd.DataFrame(columns=list(names.values())))


def _records_of(table: Table, reader: ColumnReader) -> Table:
    """Return one file's columns in use, with plain numbers and without rows of units or totals."""
    roles, keys = reader.roles, reader.keys
    if table.frame.empty:
        raise InputError(f"{table.name} has no records.")
    present = [name for name in roles.used if folded(name) in table.spelling]
    # Only some files may have a saved index, or a client column that no key names.
    optional = (UNNAMED.format(0), None if keys.client else roles.client)
    if lacking := [n for n in roles.used if folded(n) not in table.spelling and n not in optional]:
        are_features = set(lacking) <= set(roles.features)
        reader.ask(
            f"{table.name} lacks {listed(map(repr, lacking))}, which other files have.",
            setting("ignore", lacking) if are_features else {},
            setting("skip_files", [table.name]),
        )
        if not are_features:
            return replace(table, frame=pd.DataFrame(columns=roles.used))
    frame = table.frame[[table.spelling[folded(name)] for name in present]]
    frame = frame.set_axis(present, axis="columns")
    numeric = [n for n in present if n not in (roles.client, roles.text, *roles.categories)]
    numeric = [n for n in numeric if frame[n].dtype != "category" or n in roles.quantities]
    table = with_decimal_points(
        replace(table, frame=frame, questions=()), numeric, keys.decimal_mark
    )
    reader.questions.extend(table.questions)
    return replace(table, frame=_without_odd_rows(table, numeric, reader))


def _without_odd_rows(table: Table, numeric: list[str], reader: ColumnReader) -> pd.DataFrame:
    frame = table.frame
    if not numeric:
        return frame
    marks = {mark for name in numeric for mark in reader.roles.marks(name, reader.keys)}
    edges = pd.concat([frame.head(EDGE_ROWS), frame.iloc[EDGE_ROWS:].tail(EDGE_ROWS)])[numeric]
    cells = pd.Series(edges.to_numpy(object).ravel()).map(str, na_action="ignore")
    numbers, missing = as_numbers(cells, list(marks))
    numbers, missing = numbers.reshape(edges.shape), missing.reshape(edges.shape)
    if doubts.starts_with_units(numbers, missing):
        row = int(frame.index[0])
        doubt = f"{table.name}, row {row} has words above numbers, as a row of units has."
        reader.ask(doubt, setting("skip_rows", [row]))
        frame = frame.iloc[1:]
    peaks = (numbers[-1] > 0) & ~(numbers[:-1] >= numbers[-1]).any(axis=0)
    sums = [as_numbers(frame[name], list(marks))[0] for name in edges.columns[peaks]]
    if reader.keys.skip_rows is None and doubts.ends_with_totals(frame, sums):
        doubt = f"{table.name}, row {frame.index[-1]} looks like a row of totals. Is it a record?"
        reader.ask(doubt, setting("skip_rows", [-1]), setting("skip_rows", []))
        frame = frame.iloc[:-1]
    return frame


def _joined(tables: Sequence[Table], names: Sequence[str]) -> Iterator[tuple[str, pd.Series]]:
    """Yield each of these columns that all files have, indexed by file and row."""
    tables = [table for table in tables if len(table.frame)]
    if not tables:
        raise InputError("no file has all the columns that the keys name.")
    rows = np.concatenate([table.frame.index for table in tables])
    files = np.repeat(np.arange(len(tables)), [len(table.frame) for table in tables])
    levels = [[table.name for table in tables], np.arange(rows.max() + 1)]
    index = pd.MultiIndex(levels, [files, rows], verify_integrity=False)
    for name in names:
        if not all(name in table.frame for table in tables):
            continue
        parts = [table.frame[name] for table in tables]
        if any(part.dtype != parts[0].dtype for part in parts):
            dtype = "category" if all(part.dtype == "category" for part in parts) else TEXT
            parts = [pd.concat(map(as_text, parts)).astype(dtype)]
        yield name, pd.concat(parts, ignore_index=True).set_axis(index)


def _dataset(tables: list[Table], reader: ColumnReader, file_clients: Sequence[str]) -> Dataset:
    roles, keys = reader.roles, reader.keys
    values = {
        name: cells
        for name, column in _joined(tables, roles.inputs_and_outputs)
        if (cells := reader.read(column)) is not None
    }
    features = [name for name in roles.features if name in values]
    if not (features or roles.text):
        raise InputError(
            f"{tables[0].name} has no feature left: the label, the client and a row number never "
            "are one. Check data.features and data.ignore."
        )
    client = _clients(values, tables, file_clients, reader)
    kept, missing = kept_records(values, client, reader)
    if not kept.all():
        values = {
            name: _take(cells, kept, name in roles.categories) for name, cells in values.items()
        }
        client = None if client is None else client[kept]
    columns = tuple(_column(name, values[name], reader) for name in features)
    records = int(kept.sum())
    groups = {
        name: grouping(column[kept], roles.marks(name, keys))
        for name, column in _joined(tables, roles.groups)
    }
    labels = _labels(values, records, reader)
    _check_features({name: values[name] for name in features}, labels.y, client, reader)
    scaled = [*features, *roles.labels] if labels.task == "regression" else features
    dataset = Dataset(
        encode(columns, values, records),
        **labels._asdict(),
        client=client,
        columns=columns,
        features=tuple(feature for column in columns for feature in column.features),
        label=", ".join(roles.labels) or "y",
        unscaled={n: cells for n in scaled if isinstance(cells := values[n], np.ndarray)},
        missing=missing,
        groups=groups,
        warnings=tuple(reader.remarks),
        questions=tuple(reader.questions),
        summary=summarize(values, client, labels.classes, reader),
    )
    aliases = {roles.labels[0]: "y"} if len(roles.labels) == 1 else {}
    if roles.text:
        dataset = with_text(dataset, values[roles.text], keys, tables[0].name)
        aliases[roles.text] = "x"
    return replace(dataset, batch=batch_of(keys, aliases, dataset.more))


def _clients(
    values: Mapping[str, Values],
    tables: Sequence[Table],
    file_clients: Sequence[str],
    reader: ColumnReader,
) -> NDArray[np.str_] | None:
    """Return each record's client, or "" where it is missing."""
    by_column = None
    if isinstance(column := values.get(reader.roles.client or ""), pd.Categorical):
        by_column = np.array([*column.categories, ""])[column.codes]
    client = by_column
    if file_clients:
        by_file = np.repeat(file_clients, [len(table.frame) for table in tables])
        client, questions = folder_clients(by_file, by_column, reader.keys)
        reader.questions.extend(questions)
    if client is None:
        return None
    usual = client_names(client, authors=bool(reader.roles.text))
    if (is_merged := usual != client).any():
        pairs = dict(zip(client[is_merged].tolist(), usual[is_merged].tolist(), strict=True))
        merged = listed(f"{name!r} as {other!r}" for name, other in pairs.items())
        reader.remarks.append(Remark("merged-spellings", f"The clients' names read {merged}."))
    return usual


def _take(cells: Values, kept: Flags, is_declared: bool) -> Values:
    if isinstance(cells, pd.Categorical) and not is_declared:
        return cells[kept].remove_unused_categories()
    return cells[kept]


def _column(name: str, cells: Values, reader: ColumnReader) -> Column:
    is_incomplete = isinstance(cells, np.ndarray) and bool(np.isnan(cells).any())
    indicator = is_incomplete and reader.keys.missing == "indicator"
    return Column(name, _categories(cells), tuple(reader.roles.marks(name, reader.keys)), indicator)


def _categories(cells: Values) -> tuple[str, ...] | None:
    return tuple(cells.categories) if isinstance(cells, pd.Categorical) else None


def _labels(values: Mapping[str, Values], records: int, reader: ColumnReader) -> ArrayLabels:
    names, keys = reader.roles.labels, reader.keys
    if not names:
        return ArrayLabels(no_labels(records), None, task_of(None, keys))
    if keys.task == "multi-label":
        return ArrayLabels(np.hstack([_flags(n, values[n], keys) for n in names]), None, keys.task)
    cells, where = values[names[0]], f"The label {names[0]!r}"
    if isinstance(cells, pd.Categorical):
        encode_labels(cells.categories.to_numpy(object), keys, where)  # it refuses a constant
        labels = ArrayLabels(cells.codes.astype(np.int64), _categories(cells), "classes")
    else:
        if keys.task is None and names[0] in reader.categorical:
            keys = keys.model_copy(update={"task": "classes"})
        y, classes = encode_labels(cells, keys, where)
        stored = StoredLabel(values=class_values(cells, keys) if classes else ())
        labels = ArrayLabels(y, classes, task_of(classes, keys), stored)
    questions = label_questions(labels.y, labels.classes, names[0], keys)
    reader.questions.extend(questions)
    if questions and isinstance(cells, np.ndarray):  # go on as the first answer says
        return ArrayLabels(cells[:, None].astype(np.float32), None, "regression")
    return labels


def _flags(name: str, cells: Values, keys: DataKeys) -> NDArray[Any]:
    if isinstance(cells, pd.Categorical):
        flags = [FLAGS.get(category.lower()) for category in cells.categories]
        if None in flags:
            raise InputError(
                f"The label {name!r} holds {cells.categories[flags.index(None)][:40]!r}, but for "
                'data.task = "multi-label", data.label lists a column of 0 and 1 for each label. '
                "pandas' Series.str.get_dummies makes such columns."
            )
        cells = np.array(flags)[cells.codes]
    return encode_labels(cells, keys, f"The label {name!r}")[0]


def _check_features(
    features: Mapping[str, Values],
    y: NDArray[Any],
    client: NDArray[np.str_] | None,
    reader: ColumnReader,
) -> None:
    """Ask about a feature that gives the label away, and note one that only names the client."""
    owners = None if client is None else pd.factorize(client)[0]
    for name, cells in features.items():
        known, is_number = ~pd.isna(cells), isinstance(cells, np.ndarray)
        values = (cells if isinstance(cells, np.ndarray) else cells.codes)[known]
        if doubts.gives_label(values, y[known], ordered=is_number):
            doubt = f"Column {name!r} by itself determines the label, which hides every gap."
            if reader.keys.features is None:
                reader.ask(
                    f"{doubt} Is it known before the label is?",
                    setting("ignore", [name]),
                    setting("features", list(features)),
                )
            else:
                reader.remarks.append(Remark("column-gives-label", doubt))
        elif owners is not None and doubts.names_clients(values, owners[known]):
            text = f"Column {name!r} only tells the clients apart, and says nothing of new ones."
            reader.remarks.append(Remark("column-names-client", text))
