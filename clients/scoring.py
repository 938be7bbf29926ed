"""A run's losses on all the records of some seats, after any adaptation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.task import local_of, seed_of, tensors
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.models.layout import write
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.study.seeds import Purpose, generator, integer
from fedcmi_flwr.wire.requests import Request

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class SeatRows:
    records: Rows
    trained: Rows  # those that U selects


@dataclass(frozen=True)
class Scorer:
    study: Study
    model: NodeModel
    recipe: Recipe
    records: Records
    at_once: Callable[[], int]
    is_proven: bool  # in eval mode, to draw no noise, keep nothing and take each record by itself

    def __call__(self, request: Request, seats: Sequence[SeatRows]) -> Losses:
        shared = tensors(request.shared, self.records.device)
        study = self.study
        is_built_in = not (is_reference(study.model.name) or study.model.losses)
        if study.scored == "shared" and (
            is_built_in or self.is_proven
        ):  # all the seats go together
            with self.model.task(shared["weights"], None, 0) as model:
                return self._losses(model, np.concatenate([rows.records for rows in seats]))
        pairs = zip(request.seats, seats, strict=True)
        return _joined([self._seat(request, shared, seat, rows) for seat, rows in pairs])

    def _seat(self, request: Request, shared: Losses, seat: int, rows: SeatRows) -> Losses:
        position = request.run, request.round, seat
        weights, mean = shared["weights"], shared.get("personal")
        with self.model.task(
            weights, mean, integer(self.study.seed, Purpose.NOISE, *position)
        ) as model:
            common = self._losses(model, rows.records)
        if self.study.scored == "shared":
            return common
        # Seen or unseen, a client adapts in the same way. Only where it starts from differs.
        own = tensors(request.by_seat.get(seat, {}), self.records.device).get("personal", mean)
        rng = generator(self.study.seed, Purpose.ADAPTATION, *position)
        with self.model.task(weights, own, seed_of(rng)) as model:
            if self.recipe.adapt:
                self._adapt(model, request, seat, rows.trained, rng)
            if self.study.model.personal and isinstance(self.study.adapt, int):
                # Shared buffers, such as BatchNorm's statistics, move without a gradient.
                write(self.model.layout.tensors(model, "shared"), weights)
            return self._losses(model, rows.records) | prefixed("shared.", common)

    def _adapt(
        self, model: nn.Module, request: Request, seat: int, rows: Rows, rng: np.random.Generator
    ) -> None:
        study, kinds = self.study, self.model.layout.kinds
        for name, parameter in model.named_parameters() if study.model.personal else ():
            parameter.requires_grad_(parameter.requires_grad and kinds[name] == "personal")
        local = local_of(study, self.recipe, model, self.records.subset(rows), request, seat, rng)
        epochs = study.adapt if isinstance(study.adapt, int) else study.train.epochs
        assert self.recipe.adapt
        self.recipe.adapt(replace(local, epochs=epochs, lr=study.train.lr))

    @torch.no_grad()
    def _losses(self, model: nn.Module, rows: Rows) -> Losses:
        size, model = self.at_once(), model.eval()
        batches = (self.records.take(rows[at : at + size]) for at in range(0, len(rows), size))
        return _joined([dict(self.recipe.objective(model, batch)) for batch in batches])


def _joined(parts: list[Losses]) -> Losses:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
