"""All that one task may see, which is no held-out record, and the steps that methods share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedcmi_flwr.clients.augment import augment, is_augmented, transformed
from fedcmi_flwr.clients.batches import batch_count, epoch
from fedcmi_flwr.clients.methods.descent import Descent, OptimizerFactory
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Batch, Records
from fedcmi_flwr.models.transfers import upload_all
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import Study


@dataclass
class Local:
    """One client's round, as a method sees it."""

    study: Study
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
    client: str | None  # its name, or None where the clients' records are pooled
    transform: Callable[[Tensor], Tensor] | None  # data.transform
    send: dict[str, Tensor] = field(default_factory=dict)
    noise_key: bytes = b""  # on a real node, the secret of this task's privacy noise
    first_loss: Tensor | None = None

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        named = self.model.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def batches(self, epochs: int | None = None) -> Iterator[Batch]:
        """Yield the batches of some epochs, by default the round's, each shuffled anew."""
        train, size = self.study.train, len(self.records)
        repeats = range(self.epochs if epochs is None else epochs)
        if batch_count(train, size) == 1 and not (is_augmented(self.study) or self.transform):
            # Copies, since a model may write into its inputs.
            return ({name: values.clone() for name, values in self._whole.items()} for _ in repeats)
        batches = [rows for _ in repeats for rows in epoch(train, size, self.rng)]
        return map(self.take, upload_all(batches, self.records.device))

    def take(self, rows: Rows | Tensor) -> Batch:
        """Return these of the client's records as a training batch."""
        batch = self.take_transformed(rows)
        if is_augmented(self.study) and len(rows):
            batch["x"] = augment(batch["x"][None], [self.rng])[0]
        return batch

    def take_transformed(self, rows: Rows | Tensor) -> dict[str, Tensor]:
        """Return these of the client's records, after any data.transform."""
        batch = self.records.take(rows)
        if self.transform and len(rows):
            batch["x"] = transformed(batch["x"], self.transform, self.study)
        return batch

    def backward(self, batch: Batch) -> Tensor:
        """Add the gradient of the batch's mean loss to each parameter's, and return that loss."""
        device = self.records.device
        guards = self.study.autocasts and device.type == "cuda"
        with autocast(self.study, device), RecurrentInFloat32() if guards else nullcontext():
            loss = self.objective.training_loss(self.model, batch).mean()
        if loss.requires_grad:  # not if a client adapts buffers alone
            loss.backward()
        return loss.detach()

    def step(self, backward: Callable[[Batch], Tensor], batch: Batch) -> None:
        """Step on the gradients that `backward` leaves for a batch."""

        def loss_and_gradients() -> Tensor:
            for parameter in self.parameters.values():
                parameter.grad = None
            loss = backward(batch)
            if self.first_loss is None:
                self.first_loss = loss
            return loss

        self._descent.minimize(loss_and_gradients)

    def new_optimizer(self) -> Any:
        """Make the study's optimizer for the model's trainable parameters."""
        parameters, make = list(self.parameters.values()), self.make_optimizer
        if make is None:
            return torch.optim.SGD(parameters, self.lr)
        return make(parameters, self.lr if make.default_lr is None else self.rate(make.default_lr))

    def rate(self, default: Any) -> Any:
        """Return this round's rate for a function of the user's whose `lr` has this default.

        The default decays as train.lr would, and gives way to a rate that a strategy sends.
        """
        train = self.study.train
        if self.config.get("lr", train.lr) != train.lr:
            return self.lr
        return default * (self.lr / train.lr) if isinstance(default, int | float) else default

    @cached_property
    def _whole(self) -> Batch:
        return self.records.take(None)

    @cached_property
    def _descent(self) -> Descent:
        optimizer = self.new_optimizer() if self.make_optimizer and self.parameters else None
        return Descent(self.study, list(self.parameters.values()), optimizer, self.lr, self.config)


Method = Callable[[Local], None]  # what a client does in a round: it trains `local.model` in place


class RecurrentInFloat32(TorchFunctionMode):
    """Keeps recurrent layers out of CUDA's autocast, which gives them float16 whatever is asked."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return func(*args, **kwargs or {})

        def widened(part: Any) -> Any:
            if isinstance(part, list | tuple):
                return list(map(widened, part))
            is_narrow = isinstance(part, Tensor) and part.dtype == torch.bfloat16
            return part.float() if is_narrow else part

        with torch.autocast(args[0].device.type, enabled=False):
            return func(*widened(args), **kwargs or {})


def autocast(study: Study, device: torch.device) -> AbstractContextManager[Any]:
    """Compute in the study's precision, whatever the caller's is."""
    if device.type == "cpu" and not (study.autocasts or torch.is_autocast_enabled("cpu")):
        return nullcontext()  # to switch it off takes a share of a small step
    return torch.autocast(device.type, torch.bfloat16, enabled=study.autocasts)
