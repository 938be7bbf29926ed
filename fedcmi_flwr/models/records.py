"""Records as tensors on the training device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.data.dataset import Dataset, Schema
from fedcmi_flwr.models.transfers import upload
from fedcmi_flwr.study.keys import Study, is_reference

Batch = Mapping[str, Tensor]  # "x", "y" and any further inputs, with records on the first axis


@dataclass(frozen=True, eq=False)
class Records:
    tensors: Batch  # images stay uint8 until they are used: a quarter of the memory
    schema: Schema

    @classmethod
    def of(cls, dataset: Dataset, *, unscaled: bool = False) -> Self:
        """Wrap a dataset. With `unscaled`, a standardized label is back in its own units."""
        y = dataset.unscaled_y if unscaled and dataset.unscaled_y is not None else dataset.y
        arrays = {"x": dataset.x, "y": y, **dataset.more}
        tensors = {
            name: torch.from_numpy(np.require(array, requirements=["C", "W"]))
            for name, array in arrays.items()
        }
        return cls(tensors, Schema.of(dataset))

    @classmethod
    def made_up(cls, schema: Schema, count: int) -> Self:
        """Make fixed records of the right form, for a server that has no real one."""
        rng = np.random.default_rng(0)

        def inputs(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
            if np.dtype(dtype).kind == "f":
                return rng.random((count, *shape)).astype(dtype)
            most = schema.vocabulary or (256 if schema.pixels else 2)
            return rng.integers(most, size=(count, *shape)).astype(dtype)

        arrays = {name: inputs(shape, dtype) for name, shape, dtype in schema.more}
        if schema.vocabulary:
            arrays["mask"] = np.ones_like(arrays["mask"])
        arrays["x"] = inputs(schema.input_shape, schema.dtype)
        if schema.task in ("regression", "multi-label"):
            arrays["y"] = rng.integers(2, size=(count, schema.outputs)).astype(np.float32)
        else:
            arrays["y"] = rng.integers(schema.outputs, size=(count, *label_positions(schema)))
        return cls({name: torch.from_numpy(array) for name, array in arrays.items()}, schema)

    def __len__(self) -> int:
        return self.tensors["y"].shape[0]

    @property
    def device(self) -> torch.device:
        return self.tensors["y"].device

    def to(self, device: torch.device) -> Self:
        return replace(self, tensors={name: part.to(device) for name, part in self.tensors.items()})

    def subset(self, rows: NDArray[Any] | Tensor) -> Self:
        """Copy these rows. From the copy, no other record can be reached."""
        return type(self)(self._copy(rows), self.schema)

    def take(self, rows: NDArray[Any] | Tensor | None) -> dict[str, Tensor]:
        """Copy these rows, or else all, as a model gets them."""
        batch = self._copy(rows)
        if self.schema.pixels:
            batch["x"] = batch["x"].float().div_(255)
        return batch

    def head(self, count: int) -> dict[str, Tensor]:
        """Take the first rows, or all if there are fewer."""
        return self.take(np.arange(min(count, len(self))))

    def _copy(self, rows: NDArray[Any] | Tensor | None) -> dict[str, Tensor]:
        if rows is None:
            return {name: tensor.clone() for name, tensor in self.tensors.items()}
        index = upload(rows, self.device)
        return {name: tensor.index_select(0, index) for name, tensor in self.tensors.items()}


def label_positions(schema: Schema) -> tuple[int, ...]:
    """Return the shape of a record's pixels or tokens that have a class each, or ()."""
    if schema.task == "segmentation":
        return schema.stored_label.shape or ()
    return schema.input_shape if schema.task == "next-token" else ()


def passes_labels(study: Study) -> bool:
    """Tell whether a user's function gets labels. The model then learns them in their own units."""
    return any(map(is_reference, (study.model.losses, study.method.name, study.adapt)))


def for_user(batch: Batch, schema: Schema) -> list[Tensor] | dict[str, Tensor]:
    """Return a batch as a DataLoader would give it: [x, y], or a dict with `data.batch`'s keys."""
    batch = {**batch, "y": stored_labels(batch["y"], schema)}
    return {key: batch[name] for key, name in schema.batch} or [batch["x"], batch["y"]]


def stored_labels(y: Tensor, schema: Schema) -> Tensor:
    """Give a batch's labels the shape, type and values that they had in the data."""
    shape, dtype, values = schema.stored_label
    if values:
        y = upload(torch.tensor(values), y.device)[y]
    elif schema.task == "classes" and math.prod(shape or ()) > 1:
        y = (y[:, None] == torch.arange(schema.outputs, device=y.device)).long()
    if shape is not None:
        y = y.reshape(len(y), *shape)
    return y.to(getattr(torch, dtype)) if dtype else y
