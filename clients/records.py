"""A data set on the training device, and the losses of a model's outputs on it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.data.dataset import Dataset


class Records:
    def __init__(self, dataset: Dataset, device: torch.device) -> None:
        # Images stay uint8 until they are used: a quarter of the memory.
        self._x = torch.from_numpy(np.require(dataset.x, requirements=["C", "W"])).to(device)
        self._y = torch.from_numpy(np.require(dataset.y, requirements=["C", "W"])).to(device)
        self.device = device
        self.label_scale = dataset.label_scale

    def take(self, rows: NDArray[Any]) -> tuple[Tensor, Tensor]:
        """Inputs and labels, with the shape of `rows` in front."""
        index = torch.from_numpy(rows.ravel()).to(self.device)
        x, y = (t.index_select(0, index).unflatten(0, rows.shape) for t in (self._x, self._y))
        return x.float().div_(255) if x.dtype == torch.uint8 else x, y

    def losses(self, outputs: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Each record's stored losses, with a squared loss in the label's own units."""
        if y.is_floating_point():
            return {"squared": training_loss(outputs, y) * self.label_scale**2}
        error = (outputs.argmax(-1) != y).to(torch.uint8)
        return {"error": error, "cross_entropy": training_loss(outputs, y)}


def training_loss(outputs: Tensor, y: Tensor) -> Tensor:
    """Each record's cross-entropy, or its squared error summed over the outputs."""
    if y.is_floating_point():
        return (outputs.reshape(y.shape).float() - y).square().sum(-1)
    return -classes_first(outputs).log_softmax(-2).gather(-2, y.unsqueeze(-2)).squeeze(-2)


def classes_first(outputs: Tensor) -> Tensor:
    """[..., class, record]. A CPU takes a softmax several times as fast down rows as along them."""
    return outputs.float().mT.contiguous()
