"""Record-level DP-SGD (Abadi et al. 2016).

The model only ever sees one record at a time, and keeps nothing of it. So whatever its layers do,
one record moves the sum by at most the clipping norm.
"""

import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn import functional

from fedcmi_flwr.clients.batches import poisson_batches
from fedcmi_flwr.clients.methods.descent import norms
from fedcmi_flwr.clients.methods.local import Local, Method
from fedcmi_flwr.helpers.global_state import reseed, seeded
from fedcmi_flwr.models.objective import Objective, WithLoss
from fedcmi_flwr.models.records import Batch
from fedcmi_flwr.models.snapshot import Snapshot
from fedcmi_flwr.models.transfers import upload, upload_all
from fedcmi_flwr.study.keys import Study

# For some records: the task of each, in order; its loss; and by parameter, its gradient.
Chunk = tuple[Tensor, Tensor, Sequence[Tensor | None]]
CHUNK_BYTES = 64 * 2**20
UNBATCHED = "There is a performance drop"  # how vmap warns that it loops over an operation


def private_gradients(
    study: Study, size: int, noise: list[Tensor], chunks: Iterable[Chunk]
) -> tuple[Tensor, list[Tensor]]:
    """Return each task's mean loss, and the noised mean of its records' clipped gradients.

    Args:
        size: How many records each task has.
        noise: Standard normal values [task, ...] for each parameter. They are overwritten.
        chunks: All the records of one step. A Poisson batch may be empty, and leave noise alone.
    """
    sums = [values.mul_(study.privacy.noise * study.privacy.clip) for values in noise]
    every_task = torch.arange(len(sums[0]), device=sums[0].device)
    loss_and_count = torch.zeros(len(every_task), 2, device=every_task.device)
    for tasks, losses, gradients in chunks:
        records = torch.arange(len(tasks), device=tasks.device)
        starts = torch.searchsorted(tasks, every_task)
        # Unlike those of `index_add`, these sums repeat on a GPU.
        sum_by_task = partial(functional.embedding_bag, records, offsets=starts, mode="sum")
        factors = (study.privacy.clip / norms(gradients, len(tasks))).clamp(max=1)
        for total, gradient in zip(sums, gradients, strict=True):
            if gradient is not None:
                flat = gradient.reshape(len(tasks), -1)
                total += sum_by_task(flat, per_sample_weights=factors.to(flat)).view(total.shape)
        loss_and_count += sum_by_task(torch.stack([losses, torch.ones_like(losses)], 1))
    loss, count = loss_and_count.unbind(1)
    probability, _ = study.train.poisson_batches(size)
    return loss / count.clamp(min=1), [total.div_(probability * size) for total in sums]


def draw_noise(like: Tensor, generators: Sequence[Generator]) -> Tensor:
    """Draw standard normal values like a parameter from each task's generator: [task, ...]."""
    noise = like.new_empty(len(generators), *like.shape)
    for values, generator in zip(noise, generators, strict=True):
        values.normal_(generator=generator)
    return noise


def secret_noise(like: Tensor, key: bytes) -> Tensor:
    """Draw one task's noise from a cryptographic stream. torch's has only 2^32 seeds to try."""
    bits = np.frombuffer(hashlib.shake_256(key).digest(8 * like.numel()), "<u8") >> np.uint64(12)
    uniform = torch.from_numpy((bits + 0.5) / 2**52)
    return upload(torch.special.ndtri(uniform).view(1, *like.shape).to(like.dtype), like.device)


def dp_sgd(local: Local, per_record: Callable[..., Iterator[Chunk]], frozen: list[Tensor]) -> None:
    """Step on the private gradients of Poisson batches."""
    size, seed, parameters = len(local.records), torch.initial_seed(), local.parameters.values()
    # Users' code may reseed the global generator, and every step would then add the same noise.
    generator, draws = Generator(local.records.device).manual_seed(seed), itertools.count()
    reseed(seed ^ 1 << 31, local.records.device)  # so that dropout is not that noise

    def backward(batch: Batch) -> Tensor:
        # With the weights, since a layer may write into its own, as Embedding's max_norm does.
        snapshot = Snapshot(local.model, but_not_values_of=frozen)
        if key := local.noise_key:
            noise = [secret_noise(like, b"%s %d" % (key, next(draws))) for like in parameters]
        else:
            noise = [draw_noise(like, [generator]) for like in parameters]
        chunks = per_record(local.model, local.objective, batch, snapshot)
        loss, gradients = private_gradients(local.study, size, noise, chunks)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient[0])  # in its layout
        return loss[0]

    batches = poisson_batches(local.study.train, size, local.rng)
    for rows in upload_all(batches, local.records.device):
        local.step(backward, local.take(rows))


def private_method(
    model: nn.Module, frozen: list[Tensor], objective: Objective, batch: Batch
) -> Method:
    """Return DP-SGD: by `vmap` if that matches autograd on this batch, else record by record."""
    snapshot = Snapshot(model, but_not_values_of=frozen)

    def flat_gradients(per_record: Callable[..., Iterator[Chunk]], records: Batch) -> Tensor:
        with seeded(0, batch["y"].device):
            chunks = per_record(model, objective, records, snapshot)
            rows = [
                torch.cat([part.reshape(len(tasks), -1) for part in parts if part is not None], 1)
                for tasks, _, parts in chunks
            ]
        return torch.cat(rows)

    true = torch.cat([flat_gradients(_one_by_one, record) for record in _split(batch, 1)])
    with suppress(Exception):  # vmap lacks rules for some layers, such as LSTMs
        # With one dropout mask for all, each record has the mask that it had alone.
        fast = flat_gradients(partial(_together, randomness="same"), batch)
        if ((fast - true).norm(dim=1) <= 1e-4 * true.norm(dim=1)).all():
            return partial(dp_sgd, per_record=_together, frozen=frozen)
    return partial(dp_sgd, per_record=_one_by_one, frozen=frozen)


def _one_by_one(
    model: nn.Module, objective: Objective, batch: Batch, snapshot: Snapshot
) -> Iterator[Chunk]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for record in _split(batch, 1):
        loss = objective.training_loss(
            model, {name: values.clone() for name, values in record.items()}
        )
        gradients = torch.autograd.grad(loss.sum(), parameters, materialize_grads=True)
        snapshot.restore()
        yield torch.zeros_like(loss).long(), loss.detach(), [part.to_dense() for part in gradients]


def _together(
    model: nn.Module,
    objective: Objective,
    batch: Batch,
    snapshot: Snapshot,
    randomness: str = "different",
) -> Iterator[Chunk]:
    whole = WithLoss(model, objective)
    weights = {name: part.detach() for name, part in whole.named_parameters() if part.requires_grad}

    def loss(weights: dict[str, Tensor], record: Batch) -> Tensor:
        alone = {name: values[None].clone() for name, values in record.items()}
        return functional_call(whole, weights, (alone,)).sum()

    each = vmap(grad_and_value(loss), in_dims=(None, 0), randomness=randomness)
    size = max(1, CHUNK_BYTES // sum(tensor.nbytes for tensor in weights.values()))
    for records in _split(batch, size):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNBATCHED)
            gradients, losses = each(weights, records)
        snapshot.restore()
        yield torch.zeros_like(losses).long(), losses, list(gradients.values())


def _split(batch: Batch, size: int) -> Iterator[Batch]:
    for start in range(0, len(batch["y"]), size):
        yield {name: values[start : start + size] for name, values in batch.items()}
