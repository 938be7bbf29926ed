"""Dense layers that train many clients at once, each client on its own weights.

Activations are [task, record, width], where the tasks are R runs of B clients. `step` is the
gradient at a layer's output times minus the learning rate, so a step of SGD is an addition.

After some steps a client's weights are W + G'A, with A the layer's inputs so far and G their
steps. Its output on a is then aW' + (aA')G: one product that the run's clients share, and small
ones. Two of the three layers use this and never copy W. A bias is a weight on a constant 1.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
Picked = Tensor | None  # [task, record] positions among each task's records; None is all of them


def pick(values: Tensor, batch: Picked) -> Tensor:
    """Each task's batch out of [task, record, ...]."""
    if batch is None:
        return values
    return values[torch.arange(len(batch), device=batch.device)[:, None], batch]


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, for each of some matrices."""
    if not _suits_onednn(left, right):
        return left @ right if bias is None else torch.baddbmm(bias[:, None], left, right)
    parts = [
        torch.ops.mkldnn._linear_pointwise(
            matrix, right[index].T, None if bias is None else bias[index], "none", [], ""
        )
        for index, matrix in enumerate(left)
    ]
    return parts[0][None] if len(parts) == 1 else torch.stack(parts)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """For large products on a CPU, torch's usual library takes twice as long on AMD's."""
    sizes = *left.shape[1:], right.shape[2]
    return _HAS_ONEDNN and left.is_cpu and min(sizes) >= 48 and math.prod(sizes) > 10**7


class Layer(ABC):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias  # as received: [R, out, in] and [R, out]

    @abstractmethod
    def forward(self, a: Tensor, batch: Picked) -> Tensor: ...

    @abstractmethod
    def descend(self, step: Tensor, proximal: float) -> None:
        """Step for the last `forward`, after a share `proximal` of the way back to the start."""

    @abstractmethod
    def update(self, each: bool) -> list[Tensor]:
        """The change in weight and bias: a row for each task, or for each run their sum."""

    def backward(self, step: Tensor) -> Tensor:
        """The step at the layer's input."""
        raise NotImplementedError

    def _by_run(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.weight), -1, values.shape[-1])

    def _shared(self, a: Tensor) -> Tensor:
        outputs = product(self._by_run(a), self.weight.mT, self.bias)
        return outputs.view(*a.shape[:2], -1)

    def _from_factors(self, inputs: Tensor, steps: Tensor, each: bool) -> list[Tensor]:
        if not each:
            inputs, steps = self._by_run(inputs), self._by_run(steps)
        return [product(steps.mT, inputs), steps.sum(1)]


class Copied(Layer):
    """Every task has its own copy. Best for small layers, and for many records."""

    def __init__(self, weight: Tensor, bias: Tensor, clients: int) -> None:
        super().__init__(weight, bias)
        self._copies = [t.repeat_interleave(clients, dim=0) for t in (weight, bias)]

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        self._a = a
        weight = self._copies[0].mT
        # Small products are much slower with a transposed right side than the copy is.
        return product(
            a, weight if _suits_onednn(a, weight) else weight.contiguous(), self._copies[1]
        )

    def backward(self, step: Tensor) -> Tensor:
        return product(step, self._copies[0])

    def descend(self, step: Tensor, proximal: float) -> None:
        if proximal:
            for copy, start in self._beside_start():
                copy.lerp_(start, proximal)
        if _suits_onednn(step.mT, self._a):
            for copy, left, right in zip(self._copies[0], step.mT, self._a, strict=True):
                copy.add_(product(left[None], right[None])[0])
        else:
            self._copies[0].baddbmm_(step.mT, self._a)
        self._copies[1].add_(step.sum(1))

    def update(self, each: bool) -> list[Tensor]:
        changes = [copy.sub_(start) for copy, start in self._beside_start()]
        return [change.flatten(0, 1) if each else change.sum(1) for change in changes]

    def _beside_start(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._copies, (self.weight, self.bias), strict=True)
        return [(copy.unflatten(0, (len(start), -1)), start[:, None]) for copy, start in pairs]


class First(Layer):
    """A layer that reads the records themselves, so aW' and aA' are the same in every step."""

    def __init__(self, weight: Tensor, bias: Tensor, x: Tensor, kernel: Tensor) -> None:
        super().__init__(weight, bias)
        self._x, self._start, self._kernel = x, self._shared(x), kernel
        self._steps = torch.zeros_like(self._start)
        self._moved = False

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        self._batch = batch
        start = pick(self._start, batch)
        if not self._moved:
            return start.clone()
        return torch.baddbmm(start, pick(self._kernel, batch), self._steps)

    def descend(self, step: Tensor, proximal: float) -> None:
        self._moved = True
        if proximal:
            self._steps.mul_(1 - proximal)
        if self._batch is None:
            self._steps.add_(step)
        else:
            self._steps.scatter_add_(1, self._batch[..., None].expand_as(step), step)

    def update(self, each: bool) -> list[Tensor]:
        return self._from_factors(self._x, self._steps, each)


class Factored(Layer):
    """A large layer that meets few records: it keeps their inputs and steps, not its weights."""

    def __init__(self, weight: Tensor, bias: Tensor, tasks: int, visits: int) -> None:
        super().__init__(weight, bias)
        self._inputs = weight.new_empty(tasks, visits, weight.shape[2])
        self._steps = weight.new_empty(tasks, visits, weight.shape[1])
        self._seen = 0

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        self._a = a
        inputs, steps = self._history()
        return self._shared(a).baddbmm_((a @ inputs.mT).add_(1), steps)

    def backward(self, step: Tensor) -> Tensor:
        inputs, steps = self._history()
        shared = product(self._by_run(step), self.weight).view(*step.shape[:2], -1)
        return shared.baddbmm_(step @ steps.mT, inputs)

    def descend(self, step: Tensor, proximal: float) -> None:
        if proximal:
            self._history()[1].mul_(1 - proximal)
        new = slice(self._seen, self._seen + step.shape[1])
        self._inputs[:, new], self._steps[:, new] = self._a, step
        self._seen = new.stop

    def update(self, each: bool) -> list[Tensor]:
        return self._from_factors(self._inputs, self._steps, each)

    def _history(self) -> tuple[Tensor, Tensor]:
        return self._inputs[:, : self._seen], self._steps[:, : self._seen]
