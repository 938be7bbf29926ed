"""Record-level DP-SGD (Abadi et al. 2016).

The model only ever sees one record at a time, and keeps nothing of it. So whatever its layers do,
one record moves the sum by at most the clipping norm.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

from fedcmi_flwr.clients.methods.local import Local, Method
from fedcmi_flwr.helpers.global_state import reseed, seeded
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Batch
from fedcmi_flwr.models.snapshot import Snapshot

# For some records at a time: their losses, and by parameter their flat gradients [record, values].
Chunks = Iterator[tuple[Tensor, list[Tensor]]]
CHUNK_BYTES = 64 * 2**20
UNBATCHED = "There is a performance drop"  # how vmap warns that it loops over an operation


def private_method(
    model: nn.Module, frozen: list[Tensor], objective: Objective, batch: Batch
) -> Method:
    """Return DP-SGD: by `vmap` if that matches autograd on this batch, else record by record."""
    snapshot = Snapshot(model.train(), but_not_values_of=frozen)

    def flat_gradients(per_record: Callable[..., Chunks], records: Batch) -> Tensor:
        with seeded(0, batch["y"].device):
            chunks = per_record(model, objective, records, snapshot)
            return torch.cat([torch.cat(parts, 1) for _, parts in chunks])

    alone = (
        {name: t[row : row + 1] for name, t in batch.items()} for row in range(len(batch["y"]))
    )
    true = torch.cat([flat_gradients(_one_by_one, record) for record in alone])
    per_record: Callable[..., Chunks] = _one_by_one
    with suppress(Exception):  # vmap lacks rules for some layers, such as LSTMs
        # With one dropout mask for all, each record has the mask that it had alone.
        fast = flat_gradients(partial(_together, randomness="same"), batch)
        if ((fast - true).norm(dim=1) <= 1e-4 * true.norm(dim=1)).all():
            per_record = _together
    snapshot.restore()
    return partial(dp_sgd, per_record=per_record, frozen=frozen)


def dp_sgd(local: Local, per_record: Callable[..., Chunks], frozen: list[Tensor]) -> None:
    """Step on Poisson batches, with each record's gradient clipped and their sum noised."""
    privacy, size = local.study.privacy, len(local.records)
    probability, steps = local.study.train.poisson_batches(size)
    # Users' code may reseed the global generator, and every step would then add the same noise.
    secret = torch.Generator(local.records.device).manual_seed(local.seed)
    reseed(local.seed ^ 1 << 31, local.records.device)  # so that dropout is not that noise

    def backward(batch: Batch) -> Tensor:
        # With the weights, since a layer may write into its own, as Embedding's max_norm does.
        snapshot = Snapshot(local.model, but_not_values_of=frozen)
        parameters = local.parameters.values()
        sums = [torch.empty_like(tensor).normal_(generator=secret) for tensor in parameters]
        sums = [noise.mul_(privacy.noise * privacy.clip) for noise in sums]
        loss = sums[0].new_zeros(())
        # A Poisson batch may be empty, and then the step is noise alone.
        for losses, gradients in per_record(local.model, local.objective, batch, snapshot):
            norms = torch.stack([tensor.norm(dim=1) for tensor in gradients]).norm(dim=0)
            shrink = (privacy.clip / norms).clamp(max=1)
            for total, tensor in zip(sums, gradients, strict=True):
                total += (shrink @ tensor).view(total.shape)
            loss += losses.sum() / len(batch["y"])
        for parameter, total in zip(parameters, sums, strict=True):
            parameter.grad = total / (probability * size)
        return loss

    for rows in [np.flatnonzero(local.rng.random(size) < probability) for _ in range(steps)]:
        local.step(backward, local.take(rows))


def _one_by_one(model: nn.Module, objective: Objective, batch: Batch, snapshot: Snapshot) -> Chunks:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for row in range(len(batch["y"])):
        loss = objective.trained(
            model, {name: t[row : row + 1].clone() for name, t in batch.items()}
        )
        gradients = torch.autograd.grad(loss.sum(), parameters, materialize_grads=True)
        snapshot.restore()
        yield loss.detach(), [gradient.to_dense().reshape(1, -1) for gradient in gradients]


def _together(
    model: nn.Module,
    objective: Objective,
    batch: Batch,
    snapshot: Snapshot,
    randomness: str = "different",
) -> Chunks:
    whole = WithLoss(model, objective)
    weights = {
        name: tensor.detach() for name, tensor in whole.named_parameters() if tensor.requires_grad
    }

    def loss(weights: dict[str, Tensor], record: Batch) -> Tensor:
        alone = {name: tensor[None].clone() for name, tensor in record.items()}
        return functional_call(whole, weights, (alone,)).sum()

    each = vmap(grad_and_value(loss), in_dims=(None, 0), randomness=randomness)
    size = max(1, CHUNK_BYTES // sum(tensor.nbytes for tensor in weights.values()))
    for start in range(0, len(batch["y"]), size):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNBATCHED)
            gradients, losses = each(
                weights, {k: t[start : start + size] for k, t in batch.items()}
            )
        snapshot.restore()
        yield losses, [tensor.reshape(len(losses), -1) for tensor in gradients.values()]


class WithLoss(nn.Module):
    """`functional_call` swaps weights only for a module's forward, and losses may read them too."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> Tensor:
        return self.objective.trained(self.model, batch)
