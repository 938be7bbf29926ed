"""A model's parameters and buffers as one float32 vector, trainable parameters first."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError

_EXACT_INTEGERS = 2**24


class State:
    def __init__(self, model: nn.Module) -> None:
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.trainable:
            raise InputError("model.name: the model has no trainable parameters")
        self._model = model
        saved = model.state_dict()
        fixed = (*model.named_parameters(), *model.named_buffers())
        self._others = [name for name, _ in fixed if name in saved and name not in self.trainable]
        for name, tensor in zip((*self.trainable, *self._others), self._tensors(), strict=True):
            most = math.inf if tensor.is_floating_point() else _EXACT_INTEGERS
            if not (tensor.detach().double().abs() < most).all():
                raise InputError(
                    f"model.name: {name} holds NaN, infinity or integers above 2**24, which cannot "
                    "be averaged. Register such a buffer with persistent=False."
                )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The trainable parameters, in the order in which they open the vector."""
        return {name: tuple(parameter.shape) for name, parameter in self.trainable.items()}

    @torch.no_grad()
    def read(self) -> Tensor:
        return torch.cat([tensor.reshape(-1).float() for tensor in self._tensors()])

    def numpy(self) -> NDArray[np.float32]:
        return self.read().cpu().numpy()

    @torch.no_grad()
    def write(self, vector: Tensor) -> None:
        tensors = self._tensors()
        for tensor, part in zip(tensors, vector.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_((part if tensor.is_floating_point() else part.round()).view(tensor.shape))

    def _tensors(self) -> list[Tensor]:
        # Looked up each time, since a layer may replace a buffer instead of updating it.
        current = self._model.state_dict(keep_vars=True) if self._others else {}
        return [*self.trainable.values(), *(current[name] for name in self._others)]
