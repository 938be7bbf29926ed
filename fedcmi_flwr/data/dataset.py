"""Records in memory, whatever they were read from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.questions import Question
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.study import data_keys

# Segmentation is data.task = "classes" with a class for each pixel or token.
Task = Literal[data_keys.Task, "segmentation"]

PADDING = -100  # a next-token target that does not count, and torch's default `ignore_index`

# (column, client, count), in the file as it was. The client is "" where the file names none.
MissingCounts = tuple[tuple[str, str, int], ...]


class StoredLabel(NamedTuple):
    """How the source held the label, which is how users' functions get it. Empty means as in `y`.

    Args:
        shape: That of one record's label. For classes, more than one value means one-hot.
        dtype: "bool", "int64" or "float32".
        values: The number that stood for each class, unless that is its position.
    """

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    values: tuple[float, ...] = ()


class Grouping(NamedTuple):
    """Which group each record is in."""

    names: tuple[str, ...]
    codes: NDArray[np.int64]  # positions in `names`, or -1 for none


@dataclass(frozen=True)
class Column:
    """How one feature of a table becomes inputs.

    Args:
        categories: Each has an input of its own, in this order. None for a number.
        missing_values: What stands for a missing value.
        indicator: Whether a number has a second input, which is 1 where it is missing.
    """

    name: str
    categories: tuple[str, ...] | None
    missing_values: tuple[int | float | str, ...]
    indicator: bool = False

    @property
    def features(self) -> list[str]:
        """The names of its inputs."""
        if self.categories is None:
            return [self.name, f"{self.name} is missing"] if self.indicator else [self.name]
        return [f"{self.name}={category}" for category in self.categories]


@dataclass(frozen=True, eq=False)
class Dataset:
    """N records. The task decides what `y` is:

    classes      [N] int64 positions in `classes`
    regression   [N, outputs] float32
    multi-label  [N, outputs] float32, each 0 or 1
    next-token   [N, length] int64 ids or PADDING, with at least one id in each record
    segmentation [N, ...] int64 classes, negative where there is none; each record has one
    unlabelled   [N] int64 zeros
    """

    x: NDArray[Any]  # [N, ...], as a model gets it unless `pixels`
    y: NDArray[Any]
    classes: tuple[str, ...] | None  # None for every other task
    client: NDArray[np.str_] | None = None  # [N] names
    features: tuple[str, ...] = ()  # a table's columns of x, after one-hot encoding
    label: str = "y"
    label_scale: float = 1.0  # what y was divided by, so that losses return to the label's units
    image_shape: tuple[int, ...] | None = None  # (channels, height, width) if records are images
    warnings: tuple[Remark, ...] = ()
    questions: tuple[Question, ...] = ()  # doubts that the study's keys leave open
    # A table's numeric features and regression label by name, until they are standardized:
    # float32 would round a timestamp to two minutes before it could be centred.
    # Until then a missing value is NaN, here and in x.
    unscaled: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)
    task: Task = "classes"
    more: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # further inputs, each [N, ...]
    pixels: bool = False  # x is uint8, and a model gets it as float32 divided by 255
    vocabulary: int | None = None  # how many token ids there are
    batch: tuple[tuple[str, str], ...] = ()  # (a user's key, "x" or "y" or a name in `more`)
    missing: MissingCounts = ()
    # What `standardize` did to each column: (mean, sd), so that it holds (value - mean) / sd. A
    # third number is what stands for a missing value, where that is not this mean.
    scaling: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    stored_label: StoredLabel = field(default_factory=StoredLabel)
    unscaled_y: NDArray[np.float32] | None = None  # `y` in its own units, if it was standardized
    segments: int | None = None  # for segmentation, the number of classes
    columns: tuple[Column, ...] | None = None  # a table's features, before one-hot encoding
    groups: Mapping[str, Grouping] = field(default_factory=dict)  # by column of data.groups
    summary: tuple[str, ...] = ()  # what was read, to print. It quotes values, so is never stored

    def __post_init__(self) -> None:
        if (self.classes is None) == (self.task == "classes"):
            raise ValueError(f"A dataset for {self.task} cannot have classes = {self.classes}")

    @property
    def outputs(self) -> int:
        if self.classes is not None:
            return len(self.classes)
        if self.task == "next-token" and self.vocabulary is not None:
            return self.vocabulary
        return self.segments or (1 if self.y.ndim == 1 else self.y.shape[1])

    def take(self, rows: NDArray[np.int64]) -> Self:
        return replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            unscaled_y=None if self.unscaled_y is None else self.unscaled_y[rows],
            client=None if self.client is None else self.client[rows],
            unscaled={name: values[rows] for name, values in self.unscaled.items()},
            more={name: array[rows] for name, array in self.more.items()},
            groups={
                name: Grouping(names, codes[rows]) for name, (names, codes) in self.groups.items()
            },
        )

    @cached_property
    def hash(self) -> str:
        """Identifies the records and their units, and not the file or format that held them."""
        schema = replace(Schema.of(self), features=(), columns=())
        units = list(self.scaling.values())  # standardized values are the same in any units
        digest = hashlib.sha256(repr((schema, units)).encode())
        groups = (codes for _, codes in self.groups.values())
        for array in (self.x, self.y, *self.unscaled.values(), *self.more.values(), *groups):
            digest.update(np.ascontiguousarray(array).data)
        if self.client is not None:
            digest.update("\0".join(self.client.tolist()).encode())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Schema:
    """The form of a `Dataset`'s records, without any of them."""

    input_shape: tuple[int, ...]
    outputs: int
    classes: tuple[str, ...] | None
    features: tuple[str, ...]
    dtype: str
    task: Task = "classes"
    more: tuple[tuple[str, tuple[int, ...], str], ...] = ()  # (name, a record's shape, dtype)
    pixels: bool = False
    vocabulary: int | None = None
    batch: tuple[tuple[str, str], ...] = ()
    stored_label: StoredLabel = field(default_factory=StoredLabel)
    columns: tuple[Column, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls(
            input_shape=dataset.x.shape[1:],
            outputs=dataset.outputs,
            classes=dataset.classes,
            features=dataset.features,
            dtype=dataset.x.dtype.name,
            task=dataset.task,
            more=tuple((name, a.shape[1:], a.dtype.name) for name, a in dataset.more.items()),
            pixels=dataset.pixels,
            vocabulary=dataset.vocabulary,
            batch=dataset.batch,
            stored_label=dataset.stored_label,
            columns=dataset.columns or (),
        )

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Self:
        """Undo `json.loads(json.dumps(asdict(schema)))`."""
        values = {name: _tuples(value) for name, value in keys.items()}
        values["stored_label"] = StoredLabel(*values.get("stored_label", ()))
        values["columns"] = tuple(
            Column(**{name: _tuples(value) for name, value in column.items()})
            for column in keys.get("columns", ())
        )
        return cls(**values)

    def difference(self, other: "Schema") -> str | None:
        # Causes come before their effects: other features also give another input shape.
        hints = {
            "features": " Declare data.features and data.categories.",
            "classes": " Declare data.classes or data.task.",
            "task": " Declare data.task.",
            "vocabulary": " Declare data.alphabet, or give all the same data.tokenizer.",
        }
        for name in (*hints, "input_shape", "outputs", "dtype", "pixels", "more", "batch"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs:
                return f"its schema has {name} {theirs}, not {mine}.{hints.get(name, '')}"
        return None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
