"""All that the server knows of a population: who is in it, their sizes, and the records' form."""

from dataclasses import dataclass
from typing import Literal, Self

from fedcmi_flwr.data.dataset import Dataset

Sampling = Literal["independent", "dependent", "pool"]
Scaling = Literal["none", "declared", "set-aside", "whole-file"]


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


@dataclass(frozen=True)
class Census:
    schema: Schema
    data_hash: str
    sampling: Sampling
    scaling: Scaling = "none"
    # The clients of a fixed pool. Both are empty where each draw makes new clients.
    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    left_out: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
