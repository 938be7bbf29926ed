"""One sheet of an Excel workbook, with each cell as the text that a clean CSV would hold."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from fedcmi_flwr.data.tables.grid import Row, from_rows, in_use
from fedcmi_flwr.data.tables.table import TableFile, check_bytes, check_cells
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers import npz
from fedcmi_flwr.helpers.limits import Limit
from fedcmi_flwr.study.data_keys import DataKeys

# What zipfile, openpyxl and its XML parser raise for bytes that are not what they should be.
DAMAGE = (*npz.DAMAGE, AttributeError, LookupError)
# A small file can number a row 10**9, or have every cell refer to one long text.
EMPTY_ROWS = Limit(2**20, "empty rows together")
TEXT = Limit(2**31 - 1, "characters of text in a sheet")


def read_workbook(path: Path, data: DataKeys) -> TableFile:
    # pandas reads through openpyxl too, but fills the whole rectangle before it can be measured.
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(sum(own.file_size for own in archive.infolist()), f"{path.name}, unpacked,")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles, which are not read
            closing(load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheet, notes = _sheet(book, path.name, data)
            rows = in_use(_rows(sheet, path.name, data.decimal or "."), data)
            table = from_rows(rows, path.name, data, pad=True)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path.name} is not a workbook that can be read: {error}") from error
    return replace(table, warnings=(*notes, *table.warnings))


def _sheet(book: Any, file: str, data: DataKeys) -> tuple[Any, list[str]]:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs state them wrongly, which would cut rows off
    if data.sheet is not None:
        if data.sheet not in sheets:
            raise InputError(f"data.sheet is {data.sheet!r}, but {file} has {list(sheets)}.")
        return sheets[data.sheet], []
    used = [
        name
        for name, sheet in sheets.items()
        if sheet.sheet_state == "visible" and any(map(any, _values(sheet, file)))
    ]
    if not used:
        raise InputError(f"{file} is empty.")
    note = f"Of the sheets {used} in {file}, only the first is read. Name one in data.sheet."
    return sheets[used[0]], [note] if len(used) > 1 else []


def _rows(sheet: Any, file: str, decimal: str) -> Iterator[Row]:
    characters = 0
    for number, row in enumerate(_values(sheet, file), start=1):
        cells = [_text(value, decimal) for value in row]
        TEXT.check(characters := characters + sum(map(len, cells)), file)
        yield number, cells


def _values(sheet: Any, file: str) -> Iterator[tuple[object, ...]]:
    cells, empty, start = 0, 0, f"The start of {file}"
    for row in sheet.values:
        check_cells(cells := cells + (len(row) or 1), start)
        EMPTY_ROWS.check(empty := 0 if row else empty + 1, file)
        yield row


def _text(value: object, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
