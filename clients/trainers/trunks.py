"""A convolutional trunk that trains many clients at once, each client on its own weights."""

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap


class Trunk:
    def __init__(
        self, module: nn.Module, weights: dict[str, Tensor], clients: int, *, vectorize: bool
    ) -> None:
        self._module, self._vectorize = module, vectorize
        self._start = {name: weight[:, None] for name, weight in weights.items()}  # [R, 1, ...]
        self._copies = {
            name: weight.repeat_interleave(clients, dim=0).requires_grad_()
            for name, weight in weights.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        """Features [task, record, width] of images [task, record, ...]."""

        def features(weights: dict[str, Tensor], images: Tensor) -> Tensor:
            return functional_call(self._module, weights, images).flatten(1).float()

        with torch.enable_grad():
            if self._vectorize:
                self._features = vmap(features)(self._copies, x)
            else:
                tasks = zip(x, *(copy.unbind() for copy in self._copies.values()), strict=True)
                self._features = torch.stack(
                    [features(dict(zip(self._copies, copy, strict=True)), x) for x, *copy in tasks]
                )
        return self._features.detach()

    def descend(self, step: Tensor, proximal: float) -> None:
        changes = torch.autograd.grad(self._features, list(self._copies.values()), step)
        for (name, copy), change in zip(self._copies.items(), changes, strict=True):
            if proximal:
                self._by_run(name).lerp_(self._start[name], proximal)
            copy.add_(change)

    def update(self, each: bool) -> list[Tensor]:
        changes = [self._by_run(name) - start for name, start in self._start.items()]
        return [change.flatten(0, 1) if each else change.sum(1) for change in changes]

    def _by_run(self, name: str) -> Tensor:
        return self._copies[name].detach().unflatten(0, (len(self._start[name]), -1))
