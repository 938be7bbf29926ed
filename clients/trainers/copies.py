"""Any model with a copy of its weights for each task, on a first axis. Frozen ones stay single."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedcmi_flwr.clients.methods.private import WithLoss
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.trainers.rewrites import NARROW, Rewrites
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Batch


@dataclass(frozen=True)
class Copies:
    whole: WithLoss
    tensors: dict[str, Tensor]  # the shared ones, by name: [task, ...]
    trained: tuple[str, ...]
    # Wide dense weights are held transposed, as their gradients come, which spares a copy a step.
    transposed: frozenset[str]

    @classmethod
    def of(cls, model: NodeModel, objective: Objective, weights: Tensor, runs: Tensor) -> Self:
        """Give each task the row of `weights` [run, weight] that `runs` names."""
        layout, tensors = model.layout, {}
        names = layout.names("shared")
        layers = model.module.named_modules(prefix="model")
        dense = {
            f"{name}.weight"
            for name, layer in layers
            if type(layer) is nn.Linear and layer.out_features >= NARROW
        }
        parts = weights.split(layout.sizes("shared"), dim=1)
        built = layout.tensors(model.module, "shared")
        for name, part, like in zip(names, parts, built, strict=True):
            part = part.reshape(len(weights), *like.shape)
            part = (part if like.is_floating_point() else part.round()).to(like.dtype)
            part = part.mT.contiguous() if f"model.{name}" in dense else part
            tensors[f"model.{name}"] = part.index_select(0, runs)
        trained = tuple(f"model.{name}" for name in layout.optimized)
        return cls(WithLoss(model.module, objective), tensors, trained, frozenset(dense))

    @property
    def parameters(self) -> list[Tensor]:
        return [self.tensors[name] for name in self.trained]

    def of_tasks(self, tasks: Tensor | slice) -> Self:
        """Select tasks: as views for a slice, and as new copies for an index."""
        return replace(self, tensors={name: tensor[tasks] for name, tensor in self.tensors.items()})

    def gradients(
        self, batch: Batch, shares: Tensor, keys: Tensor | None, step: int
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return each task's loss and gradients, None if unused. Buffers move as they would alone.

        Args:
            batch: [task, record, ...]
            shares: [task, record], the weight of each record's loss.
            keys: [task], for dropout. Without them there is none.
        """
        leaves = {name: self.tensors[name].detach().requires_grad_() for name in self.trained}

        def losses(
            tensors: dict[str, Tensor], batch: Batch, key: Tensor | None
        ) -> tuple[Tensor, dict[str, Tensor]]:
            given = {name: t.mT if name in self.transposed else t for name, t in tensors.items()}
            left = dict(given)  # where `functional_call` puts a buffer that a layer replaces
            with Rewrites(key, step):
                record_losses = functional_call(self.whole, left, (batch,))
            return record_losses, {name: t for name, t in left.items() if t is not given[name]}

        each = vmap(losses, in_dims=(0, 0, None if keys is None else 0), randomness="error")
        with torch.enable_grad():
            record_losses, replaced = each(self.tensors | leaves, batch, keys)
        gradients = torch.autograd.grad(
            record_losses, list(leaves.values()), shares, allow_unused=True
        )
        for name, values in replaced.items():
            self.tensors[name].copy_(values)
        return (record_losses * shares).sum(1), list(gradients)

    def read(self) -> Tensor:
        """Return the weights as [task, weight], in the layout's order."""
        parts = [
            tensor.mT if name in self.transposed else tensor
            for name, tensor in self.tensors.items()
        ]
        sizes = [tensor[0].numel() for tensor in parts]
        whole = parts[0].new_empty(len(parts[0]), sum(sizes), dtype=torch.float32)
        for place, tensor in zip(whole.split(sizes, dim=1), parts, strict=True):
            place.view(tensor.shape).copy_(tensor)
        return whole
