"""Finds the training and test halves in what an app's data function returns, and replaces them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcmi_flwr.apps.records import Rows, count_records, form_of, select_records

# The containers that make each split, with the training split first.
_ARRANGEMENTS = (
    ((0, 1), (2, 3), (4, 5)),  # x_train, y_train, x_val, y_val, x_test, y_test
    ((0, 3), (1, 4), (2, 5)),
    ((0, 1), (2, 3)),
    ((0, 2), (1, 3)),  # x_train, x_test, y_train, y_test
    ((0,), (1,), (2,)),  # train, val, test
    ((0,), (1,)),
)


@dataclass(frozen=True)
class Layout:
    """Positions in the returned tuple. Anything else in it is passed on as it is."""

    train: tuple[int, ...]
    test: tuple[int, ...]
    counts: tuple[int, int] | None  # of the sizes of the two, if it has them


def possible_layouts(returned: Any) -> list[Layout]:
    """Return a layout for each split but the first, or none if this is no (train, test)."""
    if not isinstance(returned, Mapping | tuple | list):
        return []
    items = _items(returned)
    sizes = {place: size for place, item in enumerate(items) if (size := count_records(item))}
    containers = list(sizes)
    for arrangement in _ARRANGEMENTS:
        used = sum(map(len, arrangement))
        if used > len(containers):
            continue
        train, *others = splits = [tuple(containers[i] for i in split) for split in arrangement]
        forms = [[form_of(items[place]) for place in split] for split in splits]
        is_aligned = all(len({sizes[place] for place in split}) == 1 for split in splits)
        # Another container of a split's size may be a further column, which would go out of step.
        is_whole = {sizes[place] for place in containers[used:]}.isdisjoint(
            sizes[split[0]] for split in splits
        )
        if is_aligned and is_whole and all(form == forms[0] for form in forms):
            return [
                Layout(train, test, _find_counts(items, sizes[train[0]], sizes[test[0]]))
                for test in others
            ]
    return []


def _find_counts(items: list[Any], train: int, test: int) -> tuple[int, int] | None:
    numbers = [item if isinstance(item, int) else None for item in items]
    for place in range(len(items) - 1):
        if numbers[place : place + 2] == [train, test]:
            return place, place + 1
    return None


def _items(returned: Any) -> list[Any]:
    return list(returned.values() if isinstance(returned, Mapping) else returned)


class Halves:
    """One client's data. `train` and `test` are tuples of containers, such as (x, y)."""

    def __init__(self, returned: Any, layout: Layout) -> None:
        self._returned, self._layout = returned, layout
        items = _items(returned)
        self.train = tuple(items[place] for place in layout.train)
        self.test = tuple(items[place] for place in layout.test)
        self.train_size = count_records(self.train) or 0
        self.test_size = count_records(self.test) or 0

    def training(self, rows: Rows | None = None) -> Any:
        """Return some or all of the training records, as the app trains on them."""
        rows = np.arange(self.train_size) if rows is None else rows
        return select_records(self.train, rows, like=self.train)

    def training_as_test(self, rows: Rows) -> Any:
        """Return some training records, as the app tests."""
        return select_records(self.train, rows, like=self.test)

    def testing(self, rows: Rows | None = None) -> Any:
        rows = np.arange(self.test_size) if rows is None else rows
        return select_records(self.test, rows, like=self.test)

    def returning(self, train: Any, test: Any) -> Any:
        """Return what the data function would, if these were the halves."""
        items, layout = _items(self._returned), self._layout
        for place, container in zip(layout.train + layout.test, train + test, strict=True):
            items[place] = container
        if layout.counts:
            items[layout.counts[0]], items[layout.counts[1]] = map(count_records, (train, test))
        kind = type(self._returned)
        if isinstance(self._returned, Mapping):
            return kind(dict(zip(self._returned, items, strict=True)))
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
