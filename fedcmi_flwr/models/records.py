"""Records as tensors on the training device."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.data.dataset import Dataset, Schema

Batch = Mapping[str, Tensor]  # "x", "y" and any further inputs, with records on the first axis


@dataclass(frozen=True, eq=False)
class Records:
    tensors: Batch  # images stay uint8 until they are used: a quarter of the memory
    schema: Schema

    @classmethod
    def of(cls, dataset: Dataset, device: torch.device | None = None) -> Self:
        arrays = {"x": dataset.x, "y": dataset.y, **dataset.more}
        tensors = {
            name: torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
            for name, array in arrays.items()
        }
        return cls(tensors, Schema.of(dataset))

    @classmethod
    def made_up(cls, schema: Schema, count: int) -> Self:
        """Records of the right form, the same every time, for a server that may see no real one."""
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
            each = schema.input_shape if schema.task == "next-token" else ()
            arrays["y"] = rng.integers(schema.outputs, size=(count, *each))
        return cls({name: torch.from_numpy(array) for name, array in arrays.items()}, schema)

    def __len__(self) -> int:
        return len(self.tensors["y"])

    @property
    def device(self) -> torch.device:
        return self.tensors["y"].device

    def subset(self, rows: NDArray[Any]) -> Self:
        """A copy of these rows, from which no other record can be reached."""
        index = torch.from_numpy(rows).to(self.device)
        return replace(self, tensors={k: t.index_select(0, index) for k, t in self.tensors.items()})

    def take(self, rows: NDArray[Any]) -> dict[str, Tensor]:
        """A copy of these rows as a model gets them."""
        batch = dict(self.subset(rows).tensors)
        if self.schema.pixels:
            batch["x"] = batch["x"].float().div_(255)
        return batch


def for_user(batch: Batch, schema: Schema) -> list[Tensor] | dict[str, Tensor]:
    """A batch as a DataLoader gives it to users' functions: [x, y], or by `data.batch`'s keys."""
    return {key: batch[name] for key, name in schema.batch} or [batch["x"], batch["y"]]
