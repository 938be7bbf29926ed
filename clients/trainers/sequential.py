"""The plain trainer: one task after another, for any model and method. Others must match it."""

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.function import UserFunction
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.task import kept_by, local_of, seed_of
from fedcmi_flwr.clients.trainers.group import Group, Trained, Trainer
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Arrays, Request

FIRST_RECORDS = 32  # that stand for the first batch of a user's function


class SequentialTrainer(Trainer):
    name = "sequential"

    def __init__(
        self, study: Study, model: NodeModel, recipe: Recipe, records: Records, cache: Cache
    ) -> None:
        self.study, self.model, self.recipe, self.records = study, model, recipe, records

    def __call__(self, group: Group) -> Trained:
        count, each = len(group.tasks), group.each
        shape = (count if each else len(group.requests), group.weights.shape[1])
        update = group.weights.new_zeros(shape, dtype=torch.float32 if each else torch.float64)
        trained = Trained(update, group.weights.new_zeros(count))
        rngs = group.generators(self.study.seed)
        # Seeding all at once takes a fraction of what it does between tasks, from cold caches.
        for task, (rng, seed) in enumerate([(rng, seed_of(rng)) for rng in rngs]):
            run, seat = int(group.runs[task]), int(group.seats[task])
            records = self.records.subset(group.tasks[task])
            weights, trained.loss[task], trained.by_seat[run, seat] = self._train(
                group.requests[run], seat, group.weights[run], records, rng, seed
            )
            update[task if each else run] += weights.sub_(group.weights[run])
        return trained

    def _train(
        self,
        request: Request,
        seat: int,
        weights: Tensor,
        records: Records,
        rng: np.random.Generator,
        seed: int,
    ) -> tuple[Tensor, Tensor | float, Arrays]:
        """Train a client. Return its weights, its first loss, and what the server keeps for it."""
        stored, layout = request.by_seat.get(seat, {}), self.model.layout
        personal = (
            torch.tensor(stored["personal"], device=records.device)
            if "personal" in stored
            else None
        )
        loss: Tensor | float = 0.0
        # The server needs this loss in round 1, and for a strategy. We cannot see a user's.
        if isinstance(self.recipe.method, UserFunction) and (
            request.round == 1 or request.reduce == "each"
        ):
            with self.model.task(weights, personal, seed) as model, torch.no_grad():
                batch = records.take(np.arange(min(len(records), FIRST_RECORDS)))
                loss = self.recipe.objective.trained(model.eval(), batch).mean()
        with self.model.task(weights, personal, seed) as model:
            local = local_of(self.study, self.recipe, model, records, request, seat, rng)
            self.recipe.method(local)
        if local.send and self.study.privacy.level != "none":
            raise InputError("privacy.level: what this method sends is neither clipped nor noised")
        kept = kept_by(local)
        if self.study.model.personal:
            kept["personal"] = layout.read(model, "personal").cpu().numpy()
        return layout.read(model), loss if local.first_loss is None else local.first_loss, kept
