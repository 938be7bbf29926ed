"""The plain trainer: one task after another, for any model and method. Others must match it."""

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.own import OwnFunction
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.task import kept_by, local_of, seed_of, tensors
from fedcmi_flwr.clients.trainers.group import Group, Trained
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Arrays, Request

FIRST_RECORDS = 32  # that stand for the first batch of a user's function


class SequentialTrainer:
    name = "sequential"

    def __init__(
        self, study: Study, model: NodeModel, recipe: Recipe, records: Records, cache: Cache
    ) -> None:
        self.study, self.model, self.recipe, self.records = study, model, recipe, records

    @staticmethod
    def declines(study: Study, model: NodeModel, records: Records) -> None:
        return None

    def __call__(self, group: Group) -> Trained:
        runs, clients, _ = group.rows.shape
        shape = (runs, clients if group.each else 1, group.weights.shape[1])
        update = group.weights.new_zeros(
            shape, dtype=torch.float32 if group.each else torch.float64
        )
        trained = Trained(update, group.weights.new_zeros(runs, clients))
        tasks = zip(np.ndindex(runs, clients), group.generators(self.study.seed), strict=True)
        for (run, client), rng in tasks:
            seat, records = (
                int(group.seats[run, client]),
                self.records.subset(group.rows[run, client]),
            )
            weights, trained.loss[run, client], trained.by_seat[run, seat] = self._train(
                group.requests[run], seat, group.weights[run], records, rng
            )
            update[run, client if group.each else 0] += weights - group.weights[run]
        return trained

    def _train(
        self,
        request: Request,
        seat: int,
        weights: Tensor,
        records: Records,
        rng: np.random.Generator,
    ) -> tuple[Tensor, Tensor | float, Arrays]:
        """A client's round: its new weights, its first loss, and what the server keeps for it."""
        own, seed, layout = request.by_seat.get(seat, {}), seed_of(rng), self.model.layout
        personal = tensors({k: own[k] for k in own.keys() & {"personal"}}, records.device).get(
            "personal"
        )
        loss: Tensor | float = 0.0
        # The server needs this loss in round 1, and for a strategy. We cannot see a user's.
        if isinstance(self.recipe.method, OwnFunction) and (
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
