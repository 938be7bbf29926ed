"""Records in memory, whatever they were read from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Dataset:
    x: NDArray[Any]  # [N, ...] float32, or uint8 that a model sees divided by 255
    y: NDArray[Any]  # [N] int64 positions in `classes`, or [N, outputs] float32 for regression
    classes: tuple[str, ...] | None  # None for regression
    client: NDArray[np.str_] | None = None  # [N] names
    features: tuple[str, ...] = ()  # a table's columns of x, after one-hot encoding
    label: str = "y"
    label_scale: float = 1.0  # what y was divided by, so that losses return to the label's units
    image_shape: tuple[int, ...] | None = None  # (channels, height, width) if records are images
    warnings: tuple[str, ...] = ()
    # A table's numeric features and regression label by name, until they are standardized:
    # float32 would round a timestamp to two minutes before it could be centred.
    unscaled: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)

    @property
    def outputs(self) -> int:
        return self.y.shape[1] if self.classes is None else len(self.classes)

    @cached_property
    def hash(self) -> str:
        """Identifies the records themselves, not the file or format that held them."""
        digest = hashlib.sha256(repr((self.x.shape, self.classes)).encode())
        for array in (self.x, self.y, *self.unscaled.values()):
            digest.update(np.ascontiguousarray(array).data)
        if self.client is not None:
            digest.update("\0".join(self.client.tolist()).encode())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Schema:
    input_shape: tuple[int, ...]
    outputs: int
    classes: tuple[str, ...] | None  # None for regression
    features: tuple[str, ...]
    dtype: str

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        x = dataset.x
        return cls(x.shape[1:], dataset.outputs, dataset.classes, dataset.features, x.dtype.name)

    @property
    def losses(self) -> dict[str, list[float | None]]:
        """The stored losses with their ranges. The last is the one that training lowers."""
        if self.classes is None:
            return {"squared": [0.0, None]}
        return {"error": [0.0, 1.0], "cross_entropy": [0.0, None]}

    @property
    def training_loss(self) -> str:
        return [*self.losses][-1]

    def difference(self, other: "Schema") -> str | None:
        hints = {
            "features": " Declare data.features and data.categories.",
            "classes": " Declare data.classes or data.task.",
        }
        for name in ("features", "classes", "input_shape", "outputs", "dtype"):
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine != theirs:
                return f"its schema has {name} {theirs}, not {mine}.{hints.get(name, '')}"
        return None
