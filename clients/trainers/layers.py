"""Layers that train many clients at once, each client on its own weights.

Activations are [task, record, width], where the tasks are R runs of B clients. `step` is the
gradient at a layer's output times minus the learning rate, so a step of SGD is an addition.

After some steps a client's weights are W + G'A, with A the layer's inputs so far and G their
steps. Its output on a is then aW' + (aA')G: one product that the run's clients share, and small
ones. Two of the dense layers use this and never copy W. A bias is a weight on a constant 1.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedcmi_flwr.clients.trainers.rewrites import NARROW

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
Picked = Tensor | None  # [task, record] positions among each task's records; None is all of them


def pick(values: Tensor, batch: Picked) -> Tensor:
    """Return each task's batch out of [task, record, ...]."""
    if batch is None:
        return values
    return values[torch.arange(len(batch), device=batch.device)[:, None], batch]


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right + bias`, for each of some matrices."""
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
    """Tell whether it is a large product, for which torch's usual library is slow on AMD CPUs."""
    sizes = *left.shape[1:], right.shape[2]
    return _HAS_ONEDNN and left.is_cpu and min(sizes) >= 48 and math.prod(sizes) > 10**7


class Layer(ABC):
    """A layer whose runs received these tensors: weight [R, out, in] and bias [R, out]."""

    def __init__(self, received: list[Tensor]) -> None:
        self.received = received

    @abstractmethod
    def forward(self, a: Tensor, batch: Picked) -> Tensor: ...

    def backward(self, step: Tensor) -> Tensor:
        """Return the step at the layer's input."""
        raise NotImplementedError

    def descend(self, step: Tensor, proximal: float) -> None:
        """Step for the last `forward`. FedProx first undoes a share of the change so far."""
        if proximal:
            self._undo(proximal)
        self._add(step)

    @abstractmethod
    def update(self, each: bool) -> list[Tensor]:
        """Return the change in its tensors: a row for each task, or for each run their sum."""

    @abstractmethod
    def _undo(self, share: float) -> None: ...

    @abstractmethod
    def _add(self, step: Tensor) -> None: ...


class Copied(Layer):
    """Every task has its own copy. Best for small layers, and for many records."""

    def __init__(self, received: list[Tensor], clients: int) -> None:
        super().__init__(received)
        self._copies = [tensor.repeat_interleave(clients, dim=0) for tensor in received]

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        self._a, weight, bias = a, self._copies[0].mT, self._copies[1]
        if bias.shape[1] < NARROW:  # a CPU is several times as fast with the long side last
            return torch.baddbmm(bias[..., None], weight.mT, a.mT).mT
        # Small products are much slower with a transposed right side than the copy is.
        return product(a, weight if _suits_onednn(a, weight) else weight.contiguous(), bias)

    def backward(self, step: Tensor) -> Tensor:
        return product(step, self._copies[0])

    def update(self, each: bool) -> list[Tensor]:
        changes = [copy.sub_(start) for copy, start in self._beside_start()]
        return [change.flatten(0, 1) if each else change.sum(1) for change in changes]

    def _undo(self, share: float) -> None:
        for copy, start in self._beside_start():
            copy.lerp_(start, share)

    def _add(self, step: Tensor) -> None:
        if _suits_onednn(step.mT, self._a):
            for copy, left, right in zip(self._copies[0], step.mT, self._a, strict=True):
                copy.add_(product(left[None], right[None])[0])
        else:
            self._copies[0].baddbmm_(step.mT, self._a)
        self._copies[1].add_(step.sum(1))

    def _beside_start(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._copies, self.received, strict=True)
        return [(copy.unflatten(0, (len(start), -1)), start[:, None]) for copy, start in pairs]


class Trunk(Copied):
    """All of a network's convolutions, whose gradients come from autograd."""

    vmaps_on_cpu = False  # where grouped convolutions are slower than one client after another

    def __init__(self, received: list[Tensor], clients: int, module: nn.Module) -> None:
        super().__init__(received, clients)
        self._module, self._names = module, [name for name, _ in module.named_parameters()]
        # Filters lie channels-last as the images do, or each convolution would copy them so.
        self._copies = [
            copy.movedim(2, -1).contiguous().movedim(-1, 2) if copy.ndim == 5 else copy
            for copy in self._copies
        ]

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        def features(images: Tensor, *weights: Tensor) -> Tensor:
            named = dict(zip(self._names, weights, strict=True))
            return (
                functional_call(self._module, named, images, tie_weights=False).flatten(1).float()
            )

        self._leaves = [copy.detach().requires_grad_() for copy in self._copies]
        with torch.enable_grad():
            if self.vmaps_on_cpu or not a.is_cpu:
                self._features = vmap(features)(a, *self._leaves)
            else:
                self._features = torch.stack(list(map(features, a, *self._leaves)))
        return self._features.detach()

    def descend(self, step: Tensor, proximal: float) -> None:
        self._changes = torch.autograd.grad(self._features, self._leaves, step)
        super().descend(step, proximal)

    def _add(self, step: Tensor) -> None:
        for copy, change in zip(self._copies, self._changes, strict=True):
            copy.add_(change)


class _Uncopied(Layer):
    """A layer that holds each task's change as G'A: its `_steps` and `_inputs` so far."""

    _inputs: Tensor
    _steps: Tensor

    def update(self, each: bool) -> list[Tensor]:
        inputs, steps = self._inputs, self._steps
        if not each:
            inputs, steps = self._by_run(inputs), self._by_run(steps)
        return [product(steps.mT, inputs), steps.sum(1)]

    def _undo(self, share: float) -> None:
        self._steps.mul_(1 - share)

    def _shared(self, a: Tensor) -> Tensor:
        weight, bias = self.received
        return product(self._by_run(a), weight.mT, bias).view(*a.shape[:2], -1)

    def _by_run(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.received[0]), -1, values.shape[-1])


class First(_Uncopied):
    """A layer that reads the records themselves, so aW' and aA' are the same in every step."""

    def __init__(self, received: list[Tensor], x: Tensor, kernel: Tensor) -> None:
        super().__init__(received)
        self._inputs, self._start, self._kernel = x, self._shared(x), kernel
        self._steps, self._has_moved = torch.zeros_like(self._start), False

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        self._batch, start = batch, pick(self._start, batch)
        if not self._has_moved:
            return start.clone()
        return torch.baddbmm(start, pick(self._kernel, batch), self._steps)

    def _add(self, step: Tensor) -> None:
        self._has_moved = True
        if self._batch is None:
            self._steps.add_(step)
        else:
            self._steps.scatter_add_(1, self._batch[..., None].expand_as(step), step)


class Factored(_Uncopied):
    """A large layer that meets few records: it keeps their inputs and steps, not its weights."""

    def __init__(self, received: list[Tensor], tasks: int, visits: int) -> None:
        super().__init__(received)
        _, outputs, inputs = received[0].shape
        self._room = [received[0].new_empty(tasks, visits, width) for width in (inputs, outputs)]
        self._inputs, self._steps = (room[:, :0] for room in self._room)

    def forward(self, a: Tensor, batch: Picked) -> Tensor:
        self._a = a
        return self._shared(a).baddbmm_((a @ self._inputs.mT).add_(1), self._steps)

    def backward(self, step: Tensor) -> Tensor:
        shared = product(self._by_run(step), self.received[0]).view(*step.shape[:2], -1)
        return shared.baddbmm_(step @ self._steps.mT, self._inputs)

    def _add(self, step: Tensor) -> None:
        seen = self._steps.shape[1]
        self._inputs, self._steps = (room[:, : seen + step.shape[1]] for room in self._room)
        self._inputs[:, seen:], self._steps[:, seen:] = self._a, step
