"""Nested values in two other forms: dotted keys, and strict JSON."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

from fedcmi_flwr.errors import InputError


def flatten(keys: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested tables as (dotted key, value) pairs."""
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def combinations(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Return every choice of one value for each key.

    >>> combinations({"a": [1, 2], "b": [3]})
    [{'a': 1, 'b': 3}, {'a': 2, 'b': 3}]
    """
    return [dict(zip(grid, row, strict=True)) for row in itertools.product(*grid.values())]


def under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items whose names start with the prefix, without it."""
    return {name.removeprefix(prefix): named[name] for name in named if name.startswith(prefix)}


def prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in named.items()}


def dig(keys: Any, dotted: str) -> Any:
    """Return the value at a dotted key of nested tables, or None."""
    for part in dotted.split("."):
        keys = keys.get(part) if isinstance(keys, dict) else None
    return keys


def with_changes(keys: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of nested tables, with some dotted keys replaced."""
    keys = copy.deepcopy(keys)
    for key, value in changes.items():
        *parents, leaf = key.split(".")
        table = keys
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise InputError(f"{key}: {parent} is not a table")
        table[leaf] = copy.deepcopy(value)
    return keys


def plain(value: Any) -> Any:
    """Convert a result to strict JSON values, without private fields. NaN and inf become None."""
    if is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items() if name[0] != "_"}
    if hasattr(value, "columns"):  # a DataFrame; importing pandas would slow every client's start
        return plain(value.to_dict("records"))
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
