"""All that one task may see, which is no held-out record, and the steps that methods share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcmi_flwr.clients.augment import augment, is_augmented
from fedcmi_flwr.clients.methods.optimizers import MakeOptimizer, needs_closure
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Batch, Records
from fedcmi_flwr.study.keys import Study, TrainKeys


@dataclass
class Local:
    study: Study
    seed: int  # with which the global generators began this task
    model: nn.Module  # in training mode, with the received weights
    objective: Objective
    make_optimizer: MakeOptimizer | None  # None for plain SGD
    records: Records  # those that U selects
    rng: np.random.Generator
    round: int
    epochs: int
    lr: float
    config: Mapping[str, Any]  # what the strategy sent
    state: dict[str, Tensor]  # kept for this run and client
    received: dict[str, Tensor]  # the mean of the participants' latest `send`
    send: dict[str, Tensor] = field(default_factory=dict)
    first_loss: Tensor | None = None

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        return {name: own for name, own in self.model.named_parameters() if own.requires_grad}

    def batches(self) -> Iterator[Batch]:
        """Those of all its epochs."""
        return self.passes(self.epochs)

    def passes(self, count: int) -> Iterator[Batch]:
        train, size = self.study.train, len(self.records)
        if is_full_batch(train, size) and not is_augmented(self.study):
            # Copies, since a model may write into its inputs.
            return ({name: own.clone() for name, own in self._whole.items()} for _ in range(count))
        return map(self.take, [rows for _ in range(count) for rows in epoch(train, size, self.rng)])

    def take(self, rows: NDArray[np.int64]) -> Batch:
        batch = self.records.take(rows)
        if is_augmented(self.study) and len(rows):
            batch["x"] = augment(batch["x"][None], [self.rng])[0]
        return batch

    def backward(self, batch: Batch) -> Tensor:
        """Add the gradient of the batch's mean loss to each parameter's, and give that loss."""
        with autocast(self.study, self.records.device):
            loss = self.objective.trained(self.model, batch).mean()
        if loss.requires_grad:  # not if a client adapts buffers alone
            loss.backward()
        return loss.detach()

    def step(self, backward: Callable[[Batch], Tensor], batch: Batch) -> None:
        """One step on the gradients that `backward` leaves, with FedProx's term and clipping."""
        mu, parameters = self.config.get("proximal-mu", 0), self.parameters.values()
        starts = list(zip(parameters, self._start, strict=True)) if mu else []

        def plain() -> Tensor:
            for parameter in parameters:
                parameter.grad = None
            loss = backward(batch)
            self.first_loss = loss if self.first_loss is None else self.first_loss
            return loss

        def whole() -> Tensor:
            loss = plain()
            if starts:
                pull = mu / 2 * sum((own - start).square().sum() for own, start in starts)
                pull.backward()
                loss = loss + pull.detach()
            if self.study.train.clip:
                nn.utils.clip_grad_norm_(parameters, self.study.train.clip)
            return loss

        if self._optimizer is None:  # the first of torch's optimizers costs seconds of imports
            plain()
            with torch.no_grad():
                for parameter, start in starts:
                    parameter.lerp_(start, self.lr * mu)
                if moved := [own for own in parameters if own.grad is not None]:
                    slopes: list[Any] = [own.grad for own in moved]
                    torch._foreach_sub_(moved, slopes, alpha=self.lr)
        elif self._needs_closure:
            self._optimizer.step(whole)
        else:
            whole()
            self._optimizer.step()

    @cached_property
    def _whole(self) -> Batch:
        return self.records.take(np.arange(len(self.records)))

    @cached_property
    def _needs_closure(self) -> bool:
        return needs_closure(self._optimizer)

    @cached_property
    def _start(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self.parameters.values()]

    @cached_property
    def _optimizer(self) -> Any:
        if self.make_optimizer is None or not self.parameters:
            return None
        return self.make_optimizer(list(self.parameters.values()), self.lr)


Method = Callable[[Local], None]
"""What a client does in a round. It trains `local.model` in place.

Example:
    def sgd(local):  # then name it in METHODS
        for batch in local.batches():
            local.step(local.backward, batch)
"""


def autocast(study: Study, device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cpu" and not (study.autocasts or torch.is_autocast_enabled("cpu")):
        return nullcontext()  # to switch it off takes a share of a small step
    return torch.autocast(device.type, torch.bfloat16, enabled=study.autocasts)


def is_full_batch(train: TrainKeys, size: int) -> bool:
    return train.batch_size == "full" or train.batch_size >= size - 1


def cuts(train: TrainKeys, size: int) -> range:
    """Where an epoch's batches start, after the first."""
    if is_full_batch(train, size):
        return range(0)
    # Stopping short of `size - 1` joins a last batch of one record, which BatchNorm rejects, to
    # the one before.
    step = int(train.batch_size)
    return range(step, size if step == 1 else size - 1, step)


def epoch(train: TrainKeys, size: int, rng: np.random.Generator) -> list[NDArray[np.int64]]:
    """One epoch's batches, as positions among a task's records."""
    if is_full_batch(train, size):
        return [np.arange(size)]
    return np.split(rng.permutation(size), cuts(train, size))
