"""FedAvg's client: a step of the study's optimizer for each batch."""

from fedcmi_flwr.clients.methods.local import Local


def sgd(local: Local) -> None:
    """Step on the gradient of each batch's mean loss."""
    for batch in local.batches():
        local.step(local.backward, batch)
