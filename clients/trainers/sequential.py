"""The plain trainer: one client after another, for any `nn.Module`. Fast paths must match it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcmi_flwr.clients.augment import augment, is_augmented
from fedcmi_flwr.clients.records import Records, training_loss
from fedcmi_flwr.clients.trainers.group import Group, Trained, batches
from fedcmi_flwr.models.layout import State
from fedcmi_flwr.models.loader import seeded
from fedcmi_flwr.study.keys import Study


def precision(study: Study, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=study.train.precision == "bfloat16")


class SequentialTrainer:
    def __init__(self, study: Study, model: nn.Module, records: Records) -> None:
        self.study, self.model, self.records = study, model, records
        self.state = State(model)
        self.parameters = list(self.state.trainable.values())

    def __call__(self, group: Group) -> Trained:
        runs, clients, _ = group.rows.shape
        dtype = torch.float32 if group.each else torch.float64
        shape = (runs, clients if group.each else 1, group.weights.shape[1])
        update = group.weights.new_zeros(shape, dtype=dtype)
        loss = group.weights.new_zeros(runs, clients)
        self.model.train()
        tasks = zip(np.ndindex(runs, clients), group.generators(self.study.seed), strict=True)
        for (run, client), rng in tasks:
            self.state.write(group.weights[run])
            loss[run, client] = self._train(group, group.rows[run, client], rng)
            update[run, client if group.each else 0] += self.state.read() - group.weights[run]
        return Trained(update, loss)

    def _train(self, group: Group, rows: NDArray[np.int64], rng: np.random.Generator) -> Tensor:
        rate = group.rate
        received = [p.detach().clone() for p in self.parameters] if group.proximal_mu else []
        losses = []
        # Spawning leaves `rng` as it was, so the batches are those of the batched trainer.
        with seeded(int(rng.spawn(1)[0].integers(2**32)), self.records.device):
            for batch in self._batches(len(rows), rng):
                x, y = self.records.take(rows[batch])
                if is_augmented(self.study) and len(x):
                    x = augment(x[None], [rng])[0]
                loss, gradients = self._gradients(x, y, len(rows))
                losses.append(loss.detach())
                with torch.no_grad():
                    for parameter, start in zip(self.parameters, received, strict=False):
                        parameter.lerp_(start, rate * group.proximal_mu)
                    for parameter, gradient in zip(self.parameters, gradients, strict=True):
                        if gradient is not None:
                            parameter.sub_(gradient, alpha=rate)
        return losses[0]

    def _batches(self, size: int, rng: np.random.Generator) -> list[NDArray[np.int64]]:
        return batches(self.study.train, size, rng)

    def _gradients(self, x: Tensor, y: Tensor, size: int) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The loss on one batch of a client that has `size` records, and its gradients."""
        with precision(self.study, x.device):
            outputs = self.model(x)
        loss = training_loss(outputs, y).mean()
        return loss, torch.autograd.grad(loss, self.parameters, allow_unused=True)
