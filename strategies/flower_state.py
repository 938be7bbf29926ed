"""A Flower strategy's attributes as arrays for a checkpoint, where that takes no pickle."""

import types
from collections.abc import Iterator
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

from fedcmi_flwr.models import trees
from fedcmi_flwr.wire.requests import Arrays

_RECORDS = {kind.__name__: kind for kind in (ArrayRecord, ConfigRecord, MetricRecord)}


class StrategyCodec:
    """Made while a strategy is new, since the functions that it then holds need no keeping."""

    def __init__(self, strategy: Strategy) -> None:
        self._fixed = list(_fixed_parts(strategy))

    def to_arrays(self, root: Any) -> Arrays | None:
        """Return a value that holds the strategy as arrays, or None if that takes a pickle."""
        try:
            return trees.to_arrays(root, self._simplify)
        except (TypeError, RecursionError):
            return None

    def from_arrays(self, arrays: Arrays) -> Any:
        """Put the strategies' attributes back, in place, and return the value."""
        return trees.from_arrays(arrays, rebuild=self._rebuild)

    def _simplify(self, thing: Any) -> tuple[str | int, Any]:
        if isinstance(thing, Array):
            return "Array", thing.numpy()
        if type(thing) in _RECORDS.values():
            return type(thing).__name__, dict(thing)
        for place, part in enumerate(self._fixed):
            if part is thing:
                return place, vars(part) if isinstance(part, Strategy) else None
        raise TypeError

    def _rebuild(self, simple: tuple[str | int, Any]) -> Any:
        kind, content = simple
        if isinstance(kind, str):
            return Array(content) if kind == "Array" else _RECORDS[kind](content)
        if content is not None:
            self._fixed[kind].__dict__ = content
        return self._fixed[kind]


def _fixed_parts(strategy: Strategy) -> Iterator[Any]:
    """Yield the strategies, classes and functions in it, but no closure, which may hold state."""
    yield strategy
    for part in vars(strategy).values():
        if isinstance(part, Strategy) and part is not strategy:
            yield from _fixed_parts(part)
        is_plain = isinstance(part, types.FunctionType) and not part.__closure__
        if is_plain or isinstance(part, type | types.BuiltinFunctionType):
            yield part
