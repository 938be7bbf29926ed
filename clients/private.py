"""Record-level DP-SGD (Abadi et al. 2016), with Opacus's per-sample gradients."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from opacus import GradSampleModule
from torch import Tensor, nn

from fedcmi_flwr.clients.records import Records, training_loss
from fedcmi_flwr.clients.trainers.group import Group, Trained
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer
from fedcmi_flwr.study.keys import Study


class PrivateTrainer(SequentialTrainer):
    def __init__(self, study: Study, model: nn.Module, records: Records) -> None:
        super().__init__(study, model, records)
        self._sampled = GradSampleModule(model.train(), loss_reduction="sum")

    def __call__(self, group: Group) -> Trained:
        trained = super().__call__(group)
        # Buffers get no noise, so whatever they learned stays on the client.
        trained.update[..., sum(p.numel() for p in self.parameters) :] = 0
        return trained

    def _batches(self, size: int, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        chance, steps = self.study.train.poisson_batches(size)
        return [np.flatnonzero(rng.random(size) < chance) for _ in range(steps)]

    def _gradients(self, x: Tensor, y: Tensor, size: int) -> tuple[Tensor, Sequence[Tensor | None]]:
        privacy = self.study.privacy
        sums = [torch.randn_like(p) * (privacy.noise * privacy.clip) for p in self.parameters]
        loss = x.new_zeros(())
        if len(x):  # a Poisson batch may be empty, and then the step is noise alone
            loss, samples = self._per_sample(x, y)
            norms = torch.stack([s.flatten(1).norm(dim=1) for s in samples.values()]).norm(dim=0)
            shrink = (privacy.clip / norms).clamp(max=1)
            for place, sample in samples.items():
                sums[place] += torch.tensordot(shrink, sample, dims=1)
        expected = self.study.train.poisson_batches(size)[0] * size
        return loss, [total / expected for total in sums]

    def _per_sample(self, x: Tensor, y: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        self._sampled.zero_grad(set_to_none=True)
        losses = training_loss(self._sampled(x), y)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # inputs need no gradient
            losses.sum().backward()
        samples: list[Any] = [getattr(p, "grad_sample", None) for p in self.parameters]
        return losses.mean(), {place: s for place, s in enumerate(samples) if s is not None}
