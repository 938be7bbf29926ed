"""SCAFFOLD (Karimireddy et al. 2020): correct each step by how this client's gradient differs."""

import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.models.layout import matching
from fedcmi_flwr.models.records import Batch


def scaffold(local: Local) -> None:
    """`state` is the client's control variate, and `received` the server's: the mean of all."""
    # Correcting a personal tensor would pull it towards the other clients' own.
    personal = matching(local.model, local.study.model.personal)
    shared = {
        name: parameter for name, parameter in local.parameters.items() if name not in personal
    }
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
            if parameter.grad is not None:
                sums[name] += parameter.grad
            parameter.grad = (
                shifts[name].clone() if parameter.grad is None else shifts[name] + parameter.grad
            )
        return loss

    for batch in local.batches():
        local.step(backward, batch)
    # Under SGD the mean gradient is the paper's option II, and it needs no rate to divide by.
    local.state = local.send = {name: total / steps for name, total in sums.items()}
