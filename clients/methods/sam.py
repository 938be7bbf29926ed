"""Sharpness-aware minimization (Foret et al. 2021), as FedSAM's clients run it."""

from typing import Any

import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.descent import norms
from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.models.records import Batch
from fedcmi_flwr.models.snapshot import Snapshot


def sam(local: Local, radius: float = 0.05) -> None:
    """Step along the gradient at the worst weights within `radius`."""
    if radius < 0:
        raise ValueError("radius must be at least 0")
    gpus = [local.records.device] if local.records.device.type == "cuda" else []

    def backward(batch: Batch) -> Tensor:
        # The first pass leaves no trace, so both have one dropout mask and BatchNorm counts one.
        before = Snapshot(local.model, but_not_values_of=local.model.parameters())
        with torch.random.fork_rng(gpus):
            loss = local.backward({name: values.clone() for name, values in batch.items()})
        moved = [weight for weight in local.parameters.values() if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in moved]
        before.restore()
        scale, received = radius / (norms(gradients, 1)[0] + 1e-12), [w.data for w in moved]
        for weight, gradient in zip(moved, gradients, strict=True):
            weight.data = weight.data + gradient * scale
        local.backward(batch)
        for weight, data in zip(moved, received, strict=True):
            weight.data = data
        return loss

    for batch in local.batches():
        local.step(backward, batch)
