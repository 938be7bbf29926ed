"""The warnings about a table's columns, which for a folder are about all its files together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.tables.codes import (
    code_as_categories,
    code_as_quantity,
    missing_code,
    thousands_as_decimals,
)
from fedcmi_flwr.data.tables.columns import Form, Text
from fedcmi_flwr.data.tables.suspects import suspicion


@dataclass(frozen=True, eq=False)
class Reading:
    """What was made of one column."""

    file: str | None  # None for several together
    values: NDArray[np.float64] | Text
    forms: frozenset[Form]
    settled: bool  # a key says what kind of values they are
    y: NDArray[Any] | None = None  # None if the column is itself a label
    client: Text | None = None


def findings(readings: Mapping[str, Reading]) -> list[str]:
    return [text for name, own in readings.items() for text in _about(name, [own])]


def joint_findings(
    files: Sequence[Mapping[str, Reading]], y: NDArray[Any], client: Text
) -> Iterator[str]:
    """As for one table of all the records, or else what only one file shows, as a row number."""
    for name, first in files[0].items():
        parts = [own[name] for own in files if name in own]
        if len(parts) < len(files) or len({type(part.values) for part in parts}) > 1:
            yield from _about(name, parts)  # a number's name can equal that of a one-hot feature
            continue
        arrays = [p.values.codes if isinstance(p.values, Text) else p.values for p in parts]
        values: NDArray[Any] = np.concatenate(arrays)
        whole = Reading(
            None,
            replace(first.values, codes=values) if isinstance(first.values, Text) else values,
            frozenset().union(*(part.forms for part in parts)),
            first.settled,
            None if first.y is None else y,
            client,
        )
        # Another file can show that a point marks decimals.
        yield from _about(name, [whole, *(replace(part, forms=whole.forms) for part in parts)])


def _about(name: str, readings: Sequence[Reading]) -> Iterator[str]:
    """The gravest warning that any of them gives."""
    for check in (_accident, _thousands, _code):
        for own in readings:
            if text := check(name, own):
                yield f"In {own.file}: {text}" if own.file and len(readings) > 1 else text
                return


def _accident(name: str, own: Reading) -> str | None:
    return None if own.y is None else suspicion(name, own.values, own.y, own.client)


def _thousands(name: str, own: Reading) -> str | None:
    return None if isinstance(own.values, Text) else thousands_as_decimals(name, own.forms)


def _code(name: str, own: Reading) -> str | None:
    if own.settled:
        return None
    if isinstance(own.values, Text):
        return code_as_categories(name, own.values)
    missing = missing_code(name, own.values)
    return missing if own.y is None else missing or code_as_quantity(name, own.values, own.forms)
