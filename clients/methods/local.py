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
from fedcmi_flwr.clients.methods.optimizers import OptimizerFactory, needs_closure
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Batch, Records
from fedcmi_flwr.study.keys import Study, TrainKeys


@dataclass
class Local:
    """One client's round, as a method sees it."""

    study: Study
    seed: int  # with which the global generators began this task
    model: nn.Module  # in training mode, with the received weights
    objective: Objective
    make_optimizer: OptimizerFactory | None  # None for plain SGD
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
        named = self.model.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def rate(self, default: Any) -> Any:
        """Return this round's rate for a function of the user's whose `lr` has this default.

        The default decays as train.lr would, and gives way to a rate that a strategy sends.
        """
        train = self.study.train
        if self.config.get("lr", train.lr) != train.lr:
            return self.lr
        return default * (self.lr / train.lr) if isinstance(default, int | float) else default

    def new_optimizer(self) -> Any:
        """Make the study's optimizer for the model's trainable parameters."""
        parameters, make = list(self.parameters.values()), self.make_optimizer
        if make is None:
            return torch.optim.SGD(parameters, self.lr)
        return make(parameters, self.lr if make.default_lr is None else self.rate(make.default_lr))

    def batches(self) -> Iterator[Batch]:
        """Give the batches of all its epochs."""
        return self.passes(self.epochs)

    def passes(self, count: int) -> Iterator[Batch]:
        """Give the batches of `count` epochs, each shuffled anew."""
        train, size = self.study.train, len(self.records)
        if is_full_batch(train, size) and not is_augmented(self.study):
            # Copies, since a model may write into its inputs.
            return (
                {name: values.clone() for name, values in self._whole.items()} for _ in range(count)
            )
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
        """Step on the gradients that `backward` leaves, with FedProx's term and clipping."""
        mu, parameters = self.config.get("proximal-mu", 0), self.parameters.values()
        starts = list(zip(parameters, self._start, strict=True)) if mu else []

        def loss_alone() -> Tensor:
            for parameter in parameters:
                parameter.grad = None
            loss = backward(batch)
            self.first_loss = loss if self.first_loss is None else self.first_loss
            return loss

        def with_term_and_clipping() -> Tensor:
            loss = loss_alone()
            if starts:
                proximal_term = (
                    mu / 2 * sum((weight - start).square().sum() for weight, start in starts)
                )
                proximal_term.backward()
                loss = loss + proximal_term.detach()
            if self.study.train.clip:
                nn.utils.clip_grad_norm_(parameters, self.study.train.clip)
            return loss

        if self._optimizer is None:  # the first of torch's optimizers costs seconds of imports
            loss_alone()
            with torch.no_grad():
                for parameter, start in starts:
                    parameter.lerp_(start, self.lr * mu)
                if moved := [weight for weight in parameters if weight.grad is not None]:
                    gradients: list[Any] = [weight.grad for weight in moved]
                    torch._foreach_sub_(moved, gradients, alpha=self.lr)
        elif self._needs_closure:
            self._optimizer.step(with_term_and_clipping)
        else:
            with_term_and_clipping()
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
        return self.new_optimizer()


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
    """Return where an epoch's batches start, after the first."""
    if is_full_batch(train, size):
        return range(0)
    # Stopping short of `size - 1` joins a last batch of one record, which BatchNorm rejects, to
    # the one before.
    step = int(train.batch_size)
    return range(step, size if step == 1 else size - 1, step)


def epoch(train: TrainKeys, size: int, rng: np.random.Generator) -> list[NDArray[np.int64]]:
    """Draw one epoch's batches, as positions among a task's records."""
    if is_full_batch(train, size):
        return [np.arange(size)]
    return np.split(rng.permutation(size), cuts(train, size))
