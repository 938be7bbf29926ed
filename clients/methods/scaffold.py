"""SCAFFOLD (Karimireddy et al. 2020): correct each step by how this client's gradient differs."""

import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.models.layout import matching
from fedcmi_flwr.models.records import Batch


def scaffold(local: Local) -> None:
    """Shift each gradient by the control variates: the mean `received`, less one's `state`."""
    # Correcting a personal tensor would pull it towards the other clients' own.
    personal = matching(local.model, local.study.model.personal)
    shared = {name: weight for name, weight in local.parameters.items() if name not in personal}
    sums = {name: torch.zeros_like(parameter) for name, parameter in shared.items()}
    shifts = {
        name: local.received.get(name, zero) - local.state.get(name, zero)
        for name, zero in sums.items()
    }
    steps = 0

    def backward(batch: Batch) -> Tensor:
        nonlocal steps
        steps += 1
        loss = local.backward(batch)
        for name, parameter in shared.items():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            sums[name] += gradient
            parameter.grad = shifts[name] + gradient
        return loss

    for batch in local.batches():
        local.step(backward, batch)
    # Under SGD the mean gradient is the paper's option II, and it needs no rate to divide by.
    local.state = local.send = {name: total / steps for name, total in sums.items()}
