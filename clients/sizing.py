"""How much work to do at once: enough to fill a device, within its memory."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Records

# On a CPU, larger groups only fall out of the caches. Dense layers are limited by memory traffic
# and want small groups; under convolutions, a large dense layer is shared by more clients.
# These do not follow the memory budget, since the size of a group shows in a round's last bit.
DENSE_CPU_BYTES, CONVOLUTION_CPU_BYTES = 96 * 2**20, 192 * 2**20


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=_Sized)


class Cache:
    """Keeps values until it is full. Rounds come back to everything in turn, so evicting the
    oldest would evict each value just before its next use."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.clear()

    def clear(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._size = 0

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key in self._values:
            return self._values[key]
        value = make()
        if self._size + value.nbytes <= self.budget:
            self._values[key] = value
            self._size += value.nbytes
        return value


@dataclass
class MemoryEstimate:
    record: int  # bytes that training takes for each record
    task: int  # and for each client's weights and their change
    shared: int  # and for one copy of the weights that travel
    budget: int

    @classmethod
    def of(cls, model: NodeModel, objective: Objective, records: Records, budget: int) -> Self:
        """Measure a model's activations on two records."""
        batch = records.take(np.zeros(2, np.int64))
        values = [batch["x"].numel()]

        def count(_module: nn.Module, _inputs: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple) and output else output
            values.append(output.numel() if isinstance(output, Tensor) else 0)

        with model.borrowed(), model.task(model.built["shared"], None, 0) as module:
            for layer in module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    layer.register_forward_hook(count)  # until the model is put back
            with torch.no_grad():
                objective.trained(module.eval(), batch)
        if records.device.type == "cpu":
            convolves = any(isinstance(module, nn.Conv2d) for module in model.module.modules())
            budget = CONVOLUTION_CPU_BYTES if convolves else DENSE_CPU_BYTES
        # Each activation has a gradient, and about one more copy between the two.
        weights = model.layout.size("shared", "personal", "frozen")
        shared = model.layout.size("shared")
        return cls(3 * 4 * sum(values) // 2, 4 * weights, 4 * shared, budget)

    def tasks_at_once(self, records: int, *, each: bool) -> int:
        return max(1, self.budget // (records * self.record + self.task * (2 if each else 1)))

    def records_at_once(self) -> int:
        return max(1, self.budget // (2 * self.record))

    def shrink(self) -> bool:
        """Halve the budget after running out of memory. False once it is down to one task."""
        could = self.budget > self.task + self.record
        self.budget //= 2
        return could
