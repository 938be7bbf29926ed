"""How real nodes come to one schema: each tells sums of its columns, and takes the result.

Nothing that a node tells, or later trains on, sets apart fewer than `least` of its records. In a
linear model, the gradient of a feature that one patient has is that patient's residual.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.dataset import Column, Dataset, Grouping
from fedcmi_flwr.data.labels import label_questions
from fedcmi_flwr.data.names import plain_spelling, usual_spellings
from fedcmi_flwr.data.questions import ask
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.data_keys import DataKeys

Numbers = NDArray[np.float64]
NO_CATEGORY = -1


@dataclass(frozen=True)
class ColumnSums:
    """What a node tells of one column. A `count` of 0 means that it tells nothing."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0
    categories: dict[str, int] | None = None  # with their counts. None for a number
    has_missing: bool = False


@dataclass(frozen=True)
class Survey:
    """What a node tells of its data, before the nodes have a schema."""

    task: str
    label: str
    label_sums: ColumnSums
    label_dtype: str | None  # as in `StoredLabel`
    columns: list[tuple[Column, ColumnSums]]  # each without its categories
    groups: dict[str, list[str]]  # for each column of data.groups, the values that it may report


@dataclass(frozen=True)
class Agreement:
    """The schema that all nodes use, as far as the study does not declare it."""

    classes: list[str] | None = None
    columns: tuple[Column, ...] = ()
    scaling: dict[str, list[float]] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)

    def completing(self, keys: DataKeys) -> DataKeys:
        """Return a study's keys with the classes and the scaling filled in."""
        filled = {"classes": keys.classes or self.classes, "scaling": keys.scaling | self.scaling}
        return keys.model_copy(update=filled)


def survey(dataset: Dataset, least: int) -> Survey:
    """Return what a node may tell of its records."""
    label = ColumnSums()
    if dataset.classes:
        label = _count(dataset.y, dataset.classes, least)
    elif dataset.label in dataset.unscaled:
        label = _moments(dataset.unscaled[dataset.label], least)
    columns = [
        (
            Column(column.name, None, column.missing_values),
            _moments(values, least)
            if column.categories is None
            else _count(values, column.categories, least),
        )
        for column, values in _values(dataset)
    ]
    groups = {name: _common_groups(grouping, least) for name, grouping in dataset.groups.items()}
    return Survey(dataset.task, dataset.label, label, dataset.stored_label.dtype, columns, groups)


def _common_groups(grouping: Grouping, least: int) -> list[str]:
    """Return the groups that are large enough, and that leave enough records over, or none.

    >>> _common_groups(Grouping(("a", "b", "c"), np.array([0, 0, 0, 1, 1, 2])), least=2)
    ['a']
    """
    counts = np.bincount(grouping.codes + 1, minlength=len(grouping.names) + 1)[1:]
    kept = [group for group in np.argsort(-counts, kind="stable") if counts[group] >= least]
    if 0 < len(grouping.codes) - counts[kept].sum() < least:
        kept = kept[:-1]
    return [grouping.names[group] for group in sorted(kept)]


def _count(codes: NDArray[np.int64], names: Sequence[str], least: int) -> ColumnSums:
    """Count the common categories. If the rest are few, the count of the commonest hides them."""
    counts = np.bincount(_without_rare_categories(codes, least) + 1, minlength=len(names) + 1)[1:]
    common = {name: count for name, count in zip(names, counts.tolist(), strict=True) if count}
    return ColumnSums(sum(common.values()), categories=common)


def _moments(values: Numbers, least: int) -> ColumnSums:
    merged = _without_rare_numbers(values, least)
    known = merged[~np.isnan(merged)]
    if not len(known):
        return ColumnSums(has_missing=True)
    mean, variance = float(known.mean()), float(known.var()) if np.ptp(known) else 0.0
    return ColumnSums(len(known), mean, variance, has_missing=len(known) < len(values))


def agree(surveys: Mapping[str, Survey], keys: DataKeys) -> Agreement:
    """Join the surveys of the nodes, given by name, or say in one message how they differ."""
    if lines := list(_disagreements(surveys)):
        advice = "Mend the files, or settle it with data.ignore, data.categories or data.task."
        raise InputError("\n  ".join(["the nodes' data does not agree.", *lines]) + f"\n{advice}")
    first, columns, numbers = next(iter(surveys.values())), [], {}
    declared = {_folded(name): tuple(map(str, names)) for name, names in keys.categories.items()}
    for column, _ in first.columns:
        parts = [_by_name(each)[_folded(column.name)] for each in surveys.values()]
        if any(part.categories is not None for part in parts):
            names = declared.get(_folded(column.name)) or tuple(
                _joined_names([p.categories for p in parts])
            )
            columns.append(replace(column, categories=names))
            continue
        is_incomplete = any(part.has_missing for part in parts)
        columns.append(replace(column, indicator=is_incomplete and keys.missing == "indicator"))
        if keys.standardize or is_incomplete:
            numbers[column.name] = parts

    labels, classes = [each.label_sums for each in surveys.values()], None
    if first.task == "regression" and first.columns and keys.standardize:
        numbers[first.label] = labels
    if first.task == "classes" and not keys.classes:
        classes = _joined_names([label.categories for label in labels])
        if len(classes) < 2:
            raise InputError("no node has min-records of a second class. List data.classes.")
        counts = [
            sum((label.categories or {}).get(name, 0) for label in labels) for name in classes
        ]
        y = np.repeat(range(len(classes)), counts)
        ask(label_questions(y, classes, first.label, DataKeys(task=keys.task)), keys)
    scaled = set(map(_folded, keys.scaling))
    scaling = {name: pooled(sums) for name, sums in numbers.items() if _folded(name) not in scaled}
    groups = {}
    for name, *values in zip(
        first.groups, *(s.groups.values() for s in surveys.values()), strict=True
    ):
        groups[name] = _joined_names([dict.fromkeys(names, 1) for names in values])
    return Agreement(classes, tuple(columns), scaling, groups)


def pooled(parts: Sequence[ColumnSums]) -> list[float]:
    """Return the mean and the standard deviation over all nodes. That of a constant is 1.

    >>> pooled([ColumnSums(10, 1.0, 0.0), ColumnSums(10, 5.0, 0.0), ColumnSums()])
    [3.0, 2.0]
    """
    known = [(part.count, part.mean, part.variance) for part in parts if part.count]
    counts, means, variances = np.array(known or [(1, 0, 0)]).T
    mean = float(np.average(means, weights=counts))
    if not (np.ptp(means) or variances.any()):
        return [mean, 1.0]
    return [mean, float(np.average(variances + (means - mean) ** 2, weights=counts) ** 0.5)]


def _disagreements(surveys: Mapping[str, Survey]) -> Iterator[str]:
    readings: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    names = {_folded(c.name): c.name for each in surveys.values() for c, _ in each.columns}
    for node, each in surveys.items():
        readings["The label"][f"is read as {each.task}"].append(node)
        columns = _by_name(each)
        for key, name in names.items():
            if key not in columns:
                readings[f"Column {name!r}"]["is absent"].append(node)
            elif columns[key].categories is not None:
                readings[f"Column {name!r}"]["holds categories"].append(node)
            else:
                kind = "holds numbers" if columns[key].count else "is empty"
                readings[f"Column {name!r}"][kind].append(node)
    for subject, kinds in readings.items():
        if len(kinds.keys() - {"is empty"}) > 1 or "is absent" in kinds:
            cases = (f"{kind} at {', '.join(nodes)}" for kind, nodes in kinds.items())
            yield f"{subject} {'; '.join(cases)}."


def _by_name(node: Survey) -> dict[str, ColumnSums]:
    return {_folded(column.name): sums for column, sums in node.columns}


def _folded(name: str) -> str:
    return name.strip().casefold()


def _joined_names(parts: Sequence[Mapping[str, int] | None]) -> list[str]:
    """Return the nodes' categories in their usual spelling, in the order of a single table's."""
    counts = sum((Counter(part) for part in parts), Counter[str]())
    names = list(dict.fromkeys(usual_spellings(counts).values()))
    try:
        return sorted(names, key=lambda name: float(name.partition(" to under ")[0]))
    except ValueError:
        return names


def conform(dataset: Dataset, agreement: Agreement, least: int) -> Dataset:
    """Encode a node's table as was agreed, with its rare values merged into common ones."""
    groups = {}
    for (name, agreed), grouping in zip(
        agreement.groups.items(), dataset.groups.values(), strict=True
    ):
        common = _common_groups(grouping, least)
        names = [value if value in common else None for value in grouping.names]
        groups[name] = Grouping(tuple(agreed), _recoded(grouping.codes, names, agreed))
    dataset, columns = replace(dataset, groups=groups, missing=()), agreement.columns
    if not columns:
        return dataset

    stored = {_folded(column.name): (column, values) for column, values in _values(dataset)}
    blocks: list[NDArray[Any]] = []
    unscaled, records = {}, len(dataset.y)
    for column in columns:
        original, values = stored[_folded(column.name)]
        if column.categories is None:
            unscaled[column.name] = numbers = _without_rare_numbers(values, least)
            blocks += [numbers, np.isnan(numbers)] if column.indicator else [numbers]
            continue
        codes = np.full(records, NO_CATEGORY)
        if original.categories is not None:  # or else it is empty here
            merged = _without_rare_categories(values, least)
            codes = _recoded(merged, original.categories, column.categories)
        blocks += [codes == place for place in range(len(column.categories))]

    # A label's name is as the node spells it, and the scaling finds it in any letter case.
    label = {name: dataset.unscaled[name] for name in dataset.unscaled.keys() & {dataset.label}}
    missing = ((name, "", int(np.isnan(values).sum())) for name, values in unscaled.items())
    return replace(
        dataset,
        x=np.column_stack(blocks).astype(np.float32),
        columns=tuple(columns),
        features=tuple(feature for column in columns for feature in column.features),
        unscaled=unscaled | label,
        missing=tuple(row for row in missing if row[-1]),
    )


def _recoded(
    codes: NDArray[np.int64], names: Sequence[str | None], agreed: Sequence[str]
) -> NDArray[np.int64]:
    """Turn positions among a node's names into those among the agreed ones, in any spelling."""
    places = {plain_spelling(name): place for place, name in enumerate(agreed)}
    places |= {name: place for place, name in enumerate(agreed)}
    new = [places.get(name, places.get(plain_spelling(name), -1)) if name else -1 for name in names]
    return np.array([*new, NO_CATEGORY])[codes]


def _values(dataset: Dataset) -> Iterator[tuple[Column, NDArray[Any]]]:
    """Yield each feature of a table, with its numbers or its categories' positions."""
    start = 0
    for column in dataset.columns or ():
        block = dataset.x[:, start : start + len(column.features)]
        start += len(column.features)
        if column.categories is None:
            yield column, dataset.unscaled[column.name]
        else:
            yield column, (block @ np.arange(1, block.shape[1] + 1)).astype(np.int64) - 1


def _without_rare_categories(codes: NDArray[np.int64], least: int) -> NDArray[np.int64]:
    """Give the commonest category to the records of any rare one. Having none is a category too.

    >>> _without_rare_categories(np.array([0, 0, 0, 1, 1, 2, -1]), least=2).tolist()
    [0, 0, 0, 1, 1, 0, 0]
    """
    counts = np.bincount(codes + 1)
    commonest = counts.argmax() - 1 if counts.max() >= least else NO_CATEGORY
    return np.where(counts[codes + 1] < least, commonest, codes)


def _without_rare_numbers(values: Numbers, least: int) -> Numbers:
    """Blank a column that few records have, level one that few vary in, and fill in a few gaps.

    >>> _without_rare_numbers(np.array([0, 0, 0, 9, np.nan]), least=2).tolist()
    [0.0, 0.0, 0.0, 0.0, 0.0]
    """
    is_missing = np.isnan(values)
    distinct, counts = np.unique(values[~is_missing], return_counts=True)
    if counts.sum() < least:
        return np.full(len(values), np.nan)
    if counts.sum() - counts.max() < least:
        values = np.where(is_missing, np.nan, distinct[counts.argmax()])
    if is_missing.sum() < least:
        values = np.where(is_missing, np.nanmean(values), values)
    return values
