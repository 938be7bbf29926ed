"""A table's file, in any of the formats, as named columns."""

import warnings
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from fedcmi_flwr.data.questions import Question, setting
from fedcmi_flwr.data.tables.delimited import CELL_BYTES, open_text, read_delimited
from fedcmi_flwr.data.tables.layout import is_kept, table_in
from fedcmi_flwr.data.tables.table import Table, column_names, folded, table_of
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory
from fedcmi_flwr.study.data_keys import WORKBOOKS, DataKeys, format_of

XML_OVERHEAD = 5  # what a sheet takes in memory, for each byte of its XML


def read_file(path: Path, name: str, keys: DataKeys) -> Table:
    """Read a table's file, which messages call `name`."""
    suffix = format_of(path)
    try:
        check_memory(path.stat().st_size, name)
        with warnings.catch_warnings(action="ignore"):  # about styles and the like
            warnings.simplefilter("error", pd.errors.ParserWarning)  # cells would be lost
            if suffix in READERS:
                return frame_table(READERS[suffix](path, keys), name, keys)
            if suffix in WORKBOOKS:
                return _read_workbook(path, name, keys)
            return read_delimited(path, name, keys)
    except (InputError, MemoryError):
        raise
    except UnicodeError as error:
        raise InputError(
            f"{name} is not text in the encoding {keys.encoding}. Save it as UTF-8, or set "
            'data.encoding: Excel writes "cp1252" for CSV and "utf-16" for Unicode text.'
        ) from error
    except Exception as error:  # the readers' errors for a damaged file have no common class
        options = " with the options of data.read" if keys.read else ""
        raise InputError(
            f"data.source: cannot read {name} as {suffix}{options}: {str(error).strip()}"
        ) from error


def frame_table(frame: pd.DataFrame, name: str, keys: DataKeys) -> Table:
    """Return a DataFrame's table, without the rows of data.skip_rows."""
    table = table_of(frame, name)
    if not keys.skip_rows:
        return table
    return replace(table, frame=table.frame[is_kept(table.frame.index.to_numpy(), keys)])


def _read_parquet(path: Path, keys: DataKeys) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        cells = file.metadata.num_rows * file.metadata.num_columns
        check_memory(cells * CELL_BYTES // 2, path.name)
        column_names(file.schema_arrow.names, path.name)
        described = (file.schema_arrow.pandas_metadata or {}).get("columns", ())
    frame = pd.read_parquet(path, **keys.read)
    # Categories that are numbers come back as plain numbers.
    categorical = [entry["name"] for entry in described if entry["pandas_type"] == "categorical"]
    return frame.astype({name: "category" for name in categorical if name in frame})


def _read_json_lines(path: Path, keys: DataKeys) -> pd.DataFrame:
    verbatim = {"dtype": False, "convert_dates": False, "convert_axes": False}
    with open_text(path, keys) as text:
        return pd.read_json(text, lines=True, precise_float=True, **(verbatim | keys.read))


def _read_labelled(path: Path, keys: DataKeys) -> pd.DataFrame:
    """Read SPSS or Stata. A column is categories only if every one of its numbers has a label."""
    read = pd.read_stata if format_of(path) == ".dta" else pd.read_spss
    frame = read(path, **keys.read)
    codes = read(path, **(keys.read | {"convert_categoricals": False}))
    quantities = {folded(name) for name in keys.quantities}
    if keys.task == "regression" and isinstance(keys.label, str):
        quantities.add(folded(keys.label))
    marks = keys.missing_values
    for name in frame.select_dtypes("category"):
        is_labelled = all(isinstance(value, str) for value in frame[name].cat.categories)
        if not is_labelled or folded(name) in quantities:
            frame[name] = codes[name]
        elif isinstance(marks, dict):
            declared = [mark for key in marks if folded(key) == folded(name) for mark in marks[key]]
            frame[name] = frame[name].mask(codes[name].isin(declared))
        elif folded(name) != folded(keys.client or "client"):
            frame[name] = frame[name].mask(codes[name].isin(marks))
    return frame


def _read_sas(path: Path, keys: DataKeys) -> pd.DataFrame:
    import pyreadstat  # pandas' own reader turns a transport file's zeros into 5e-79

    is_transport = format_of(path) == ".xpt"
    read = pyreadstat.read_xport if is_transport else pyreadstat.read_sas7bdat
    return read(str(path), **keys.read)[0]


READERS: dict[str, Callable[[Path, DataKeys], pd.DataFrame]] = {
    ".parquet": _read_parquet,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".sav": _read_labelled,
    ".zsav": _read_labelled,
    ".dta": _read_labelled,
    ".sas7bdat": _read_sas,
    ".xpt": _read_sas,
}


def _read_workbook(path: Path, name: str, keys: DataKeys) -> Table:
    is_old = format_of(path) == ".xls"
    if not is_old:
        with zipfile.ZipFile(path) as archive:
            check_memory(XML_OVERHEAD * sum(part.file_size for part in archive.infolist()), name)
    # Only with these options do the libraries say which cells are merged.
    engine_options = {"formatting_info": True} if is_old else {"read_only": False}
    with pd.ExcelFile(path, "xlrd" if is_old else "openpyxl", engine_kwargs=engine_options) as book:
        if keys.sheet is not None and keys.sheet not in book.sheet_names:
            raise InputError(f"data.sheet is {keys.sheet!r}, but {name} has {book.sheet_names}.")
        extents = {title: _extent(book, title) for title in book.sheet_names}
        titles = [keys.sheet] if keys.sheet else [t for t in extents if extents[t][0] > 1]
        if not titles:
            raise InputError(f"{name} is empty.")
        cells, merged = extents[titles[0]]
        check_memory(cells * CELL_BYTES, name)
        options = {"header": None, "dtype": object, "keep_default_na": False} | keys.read
        grid = book.parse(titles[0], **options)
    for top, bottom, left, right in merged:
        if top < grid.shape[0] and left < grid.shape[1]:
            grid.iloc[top:bottom, left:right] = grid.iat[top, left]
    questions = []
    if len(titles) > 1:
        answers = tuple(setting("sheet", title) for title in titles)
        questions.append(Question(f"{name} has several sheets. Which holds the records?", answers))
    table = table_in(grid, name, keys)
    return replace(table, questions=(*questions, *table.questions))


def _extent(book: pd.ExcelFile, title: str) -> tuple[int, list[Any]]:
    """Return a sheet's number of cells, and each merged range as (top, bottom, left, right)."""
    if book.engine == "xlrd":
        sheet = book.book.sheet_by_name(title)
        return sheet.nrows * sheet.ncols, sheet.merged_cells
    sheet = book.book[title]
    merged = [(r.min_row - 1, r.max_row, r.min_col - 1, r.max_col) for r in sheet.merged_cells]
    return sheet.max_row * sheet.max_column, merged
