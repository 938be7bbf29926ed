"""Sharpness-aware minimization (Foret et al. 2021), as FedSAM's clients run it."""

import torch
from torch import Tensor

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
        gradients = {
            parameter: parameter.grad
            for parameter in local.parameters.values()
            if parameter.grad is not None
        }
        before.restore()
        norm = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
        weights = {parameter: parameter.data for parameter in gradients}
        for parameter, gradient in gradients.items():
            parameter.data = parameter.data + gradient * (radius / (norm + 1e-12))
        local.backward(batch)
        for parameter, data in weights.items():
            parameter.data = data
        return loss

    for batch in local.batches():
        local.step(backward, batch)
