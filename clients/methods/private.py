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
from fedcmi_flwr.helpers.generators import reseed, seeded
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
    """DP-SGD by `vmap` if that gives autograd's gradients on this batch, else record by record."""
    snapshot = Snapshot(model.train(), but_not_values_of=frozen)

    def gradients(find: Callable[..., Chunks], records: Batch) -> Tensor:
        with seeded(0, batch["y"].device):
            chunks = find(model, objective, records, snapshot)
            return torch.cat([torch.cat(own, 1) for _, own in chunks])

    alone = ({name: t[at : at + 1] for name, t in batch.items()} for at in range(len(batch["y"])))
    true = torch.cat([gradients(_one_by_one, record) for record in alone])
    find: Callable[..., Chunks] = _one_by_one
    with suppress(Exception):  # vmap lacks rules for some layers, such as LSTMs
        # With one dropout mask for all, each record has the mask that it had alone.
        fast = gradients(partial(_together, randomness="same"), batch)
        if ((fast - true).norm(dim=1) <= 1e-4 * true.norm(dim=1)).all():
            find = _together
    snapshot.restore()
    return partial(dp_sgd, find=find, frozen=frozen)


def dp_sgd(local: Local, find: Callable[..., Chunks], frozen: list[Tensor]) -> None:
    privacy, size = local.study.privacy, len(local.records)
    chance, steps = local.study.train.poisson_batches(size)
    # Users' code may reseed the global generator, and every step would then add the same noise.
    secret = torch.Generator(local.records.device).manual_seed(local.seed)
    reseed(local.seed ^ 1 << 31, local.records.device)  # so that dropout is not that noise

    def backward(batch: Batch) -> Tensor:
        # With the weights, since a layer may write into its own, as Embedding's max_norm does.
        snapshot = Snapshot(local.model, but_not_values_of=frozen)
        parameters = local.parameters.values()
        sums = [torch.empty_like(own).normal_(generator=secret) for own in parameters]
        sums = [noise.mul_(privacy.noise * privacy.clip) for noise in sums]
        loss = sums[0].new_zeros(())
        # A Poisson batch may be empty, and then the step is noise alone.
        for losses, gradients in find(local.model, local.objective, batch, snapshot):
            norms = torch.stack([own.norm(dim=1) for own in gradients]).norm(dim=0)
            shrink = (privacy.clip / norms).clamp(max=1)
            for total, own in zip(sums, gradients, strict=True):
                total += (shrink @ own).view(total.shape)
            loss += losses.sum() / len(batch["y"])
        for parameter, total in zip(parameters, sums, strict=True):
            parameter.grad = total / (chance * size)
        return loss

    for rows in [np.flatnonzero(local.rng.random(size) < chance) for _ in range(steps)]:
        local.step(backward, local.take(rows))


def _one_by_one(model: nn.Module, objective: Objective, batch: Batch, snapshot: Snapshot) -> Chunks:
    parameters = [own for own in model.parameters() if own.requires_grad]
    for at in range(len(batch["y"])):
        loss = objective.trained(model, {name: t[at : at + 1].clone() for name, t in batch.items()})
        found = torch.autograd.grad(loss.sum(), parameters, materialize_grads=True)
        snapshot.restore()
        yield loss.detach(), [gradient.to_dense().reshape(1, -1) for gradient in found]


def _together(
    model: nn.Module,
    objective: Objective,
    batch: Batch,
    snapshot: Snapshot,
    randomness: str = "different",
) -> Chunks:
    whole = WithLoss(model, objective)
    weights = {name: own.detach() for name, own in whole.named_parameters() if own.requires_grad}

    def loss(weights: dict[str, Tensor], record: Batch) -> Tensor:
        alone = {name: own[None].clone() for name, own in record.items()}
        return functional_call(whole, weights, (alone,)).sum()

    each = vmap(grad_and_value(loss), in_dims=(None, 0), randomness=randomness)
    size = max(1, CHUNK_BYTES // sum(own.nbytes for own in weights.values()))
    for at in range(0, len(batch["y"]), size):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNBATCHED)
            gradients, losses = each(weights, {k: t[at : at + size] for k, t in batch.items()})
        snapshot.restore()
        yield losses, [own.reshape(len(losses), -1) for own in gradients.values()]


class WithLoss(nn.Module):
    """`functional_call` swaps weights only for a module's forward, and losses may read them too."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> Tensor:
        return self.objective.trained(self.model, batch)
