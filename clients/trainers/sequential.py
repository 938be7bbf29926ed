"""The plain trainer: one client after another, for any model and method."""

import json

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.context import seed_of
from fedcmi_flwr.clients.methods.function import UserFunction
from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.clients.trainers.group import Group, Trained, Trainer
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.models import trees
from fedcmi_flwr.models.transfers import download
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.wire.requests import Arrays, Request

FIRST_RECORDS = 32  # that stand for the first batch of a user's function


class SequentialTrainer(Trainer):
    def __call__(self, group: Group) -> Trained:
        # Seeding all at once takes a fraction of what it does between tasks, from cold caches.
        noise = iter([(rng, seed_of(rng)) for rng in group.generators(self.context.study.seed)])
        updates, losses, kept = [], [], {}
        for part, weights in zip(group.parts, group.weights(self.context.device), strict=True):
            changes, total = [], torch.zeros_like(weights, dtype=torch.float64)
            for seat, rows in zip(part.seats, part.tasks, strict=True):
                change, loss, arrays = self._train(part.request, seat, rows, weights, *next(noise))
                losses.append(loss)
                if arrays:
                    kept[part.request, seat] = arrays
                if group.each:
                    changes.append(change)
                else:
                    total.add_(change, alpha=len(rows))
            updates.append(torch.stack(changes) if group.each else total[None])
        return Trained(updates, torch.stack(losses), kept)

    def _train(
        self,
        request: Request,
        seat: int,
        rows: Rows,
        weights: Tensor,
        rng: np.random.Generator,
        seed: int,
    ) -> tuple[Tensor, Tensor, Arrays]:
        """Train a client. Return its change, its first loss, and what the server keeps for it."""
        context, model, method = self.context, self.context.model, self.context.method
        personal, loss = context.personal(request, seat), weights.new_zeros(())
        # The server needs this loss in round 1, and for a strategy. We cannot see a user's.
        if isinstance(method, UserFunction) and (request.round == 1 or request.reduce == "each"):
            with model.task(weights, personal, seed) as module, torch.no_grad():
                batch = context.records.take(rows[:FIRST_RECORDS])
                loss = context.objective.training_loss(module.eval(), batch).mean()

        with model.task(weights, personal, seed) as module:
            local = context.local(request, seat, rows, rng)
            method(local)

        kept = _state_and_send(local)
        if context.study.model.personal:
            kept["personal"] = download(model.layout.read(module, "personal"))
        change = model.layout.read(module).sub_(weights)
        return change, loss if local.first_loss is None else local.first_loss, kept


def _copy(tensor: Tensor) -> np.ndarray:
    return download(tensor.detach().clone())


def _state_and_send(local: Local) -> dict[str, np.ndarray]:
    """Copy a task's `state` and `send`, which may hold views of the model's own weights."""
    if local.send and local.study.privacy.level != "none":
        raise InputError("privacy.level: what this method sends is neither clipped nor noised")
    try:
        kept = prefixed("state.", trees.to_arrays(local.state, copy=_copy)) if local.state else {}
    except TypeError as error:
        raise InputError(
            f"method.name: `state` holds {error}. It keeps tensors, arrays, numbers and text, in "
            "dicts and lists. Of a model or an optimizer, keep the state_dict()."
        ) from None
    for key, value in local.send.items():
        is_number = isinstance(value, Tensor | np.ndarray | int | float)
        if not (is_number and isinstance(key, str | int)):
            raise InputError(
                f"method.name: send[{key!r}] = {type(value).__name__} has no mean over clients. "
                "Its keys are text or whole numbers, and its values tensors."
            )
        kept[f"send.{json.dumps(key)}"] = _copy(torch.as_tensor(value))
    return kept
