"""JSON Lines as a table: an object a line, and a column for each key."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from fedcmi_flwr.data.tables.table import BATCH_CELLS, COLUMNS, TableFile, check_cells, check_names
from fedcmi_flwr.errors import InputError

# Numbers stay as spelled, since the readers of pandas and Arrow give a whole column one type.
DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


def read_json_lines(text: TextIO, file: str) -> TableFile:
    chunks: dict[str, list[pa.Array]] = {}
    nested, numbers = set(), list[int]()
    for batch in _batches(text, file):
        names = dict.fromkeys([*chunks, *(name for record in batch.values() for name in record)])
        COLUMNS.check(len(names), file)
        check_cells((len(numbers) + len(batch)) * len(names), f"The start of {file}")
        for name in names:
            values = [record.get(name) for record in batch.values()]
            if {list, dict} & set(map(type, values)):
                nested.add(name)
                values = [None] * len(values)  # as text, a deep one would overflow the stack
            if name not in chunks:
                chunks[name] = [pa.nulls(len(numbers), pa.string())]
            cells = [own if own is None else str(own) for own in values]
            chunks[name].append(pa.array(cells, pa.string()))
        numbers += batch
    check_names(list(chunks), file)
    # Such a column is refused by its type, but only if the study uses it.
    chunks |= {name: [pa.nulls(len(numbers), pa.list_(pa.null()))] for name in nested}
    columns = {name.strip(): pa.chunked_array(own) for name, own in chunks.items()}
    return TableFile(file, columns, np.array(numbers, np.int64))


def _batches(text: TextIO, file: str) -> Iterator[dict[int, dict[str, Any]]]:
    """Records by their line."""
    batch, cells = {}, 0
    for number, line in enumerate(text, start=1):
        if not line.strip():
            continue
        try:
            record = DECODER.decode(line)
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(
                f"{file}, line {number}: {line.strip()[:40]!r} is not one whole JSON object, as "
                "each line of JSON Lines must be."
            )
        batch[number] = record
        if (cells := cells + len(record) + 1) >= BATCH_CELLS:
            yield batch
            batch, cells = {}, 0
    yield batch
