"""The gradients of DP-SGD for many tasks, with the batches and the noise that each has alone.

Each sampled record gets a copy of its task's model, sees no other record, and leaves nothing
behind in it. So one record moves one task's sum by at most the clipping norm.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedcmi_flwr.clients.task import seed_of
from fedcmi_flwr.clients.trainers.copies import Copies
from fedcmi_flwr.clients.trainers.descent import norms
from fedcmi_flwr.clients.trainers.dropout import scrambled
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import Study


def private_gradients(
    study: Study,
    copies: Copies,
    records: Records,
    tasks: Sequence[Rows],
    rngs: Sequence[np.random.Generator],
    keys: Tensor | None,
) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Yield for each step the tasks' losses and their clipped and noised gradients."""
    rows, privacy, device = np.stack(tasks), study.privacy, records.device
    probability, count = study.train.poisson_batches(size := rows.shape[1])
    generators = [torch.Generator().manual_seed(seed_of(rng)) for rng in rngs]
    for number in range(count):
        is_in = np.stack([rng.random(size) for rng in rngs]) < probability
        sums = [values.mul_(privacy.noise * privacy.clip) for values in _noise(copies, generators)]
        loss = sums[0].new_zeros(len(rows))
        if is_in.any():  # or else the step is noise alone
            task, place = torch.from_numpy(np.stack(is_in.nonzero())).to(device)
            batch = {name: values[:, None] for name, values in records.take(rows[is_in]).items()}
            record_keys = None if keys is None else scrambled(keys[task].long() << 32 | place) | 1
            losses, gradients = copies.of_tasks(task).gradients(
                batch, loss.new_ones(len(task), 1), record_keys, number
            )
            shrink = (privacy.clip / norms(gradients)).clamp(max=1)
            every = torch.arange(len(task), device=device)
            starts = torch.searchsorted(task, torch.arange(len(rows), device=device))
            # Weighted sums of each task's rows. Unlike `index_add`, they repeat on a GPU.
            for total, gradient in zip(sums, gradients, strict=True):
                if gradient is not None:
                    flat = gradient.reshape(len(task), -1)
                    total += functional.embedding_bag(
                        every, flat, starts, mode="sum", per_sample_weights=shrink
                    ).view(total.shape)
            loss = functional.embedding_bag(every, losses[:, None], starts, mode="mean")[:, 0]
        yield loss, [total.div_(probability * size) for total in sums]


def _noise(copies: Copies, generators: list[torch.Generator]) -> Iterator[Tensor]:
    """Draw on the host, where a task's generator gives what it gives the sequential trainer."""
    for name, parameter in zip(copies.trained, copies.parameters, strict=True):
        is_transposed = name in copies.transposed
        noise = torch.empty((parameter.mT if is_transposed else parameter).shape)
        for row, generator in zip(noise, generators, strict=True):
            row.normal_(generator=generator)
        yield (noise.mT.contiguous() if is_transposed else noise).to(parameter.device)
