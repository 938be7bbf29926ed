"""A run's losses on all the records of some clients, after any adaptation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.context import Context, seed_of
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.models.layout import write
from fedcmi_flwr.sampling.designs import Mask
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.seeds import Purpose, generator, integer
from fedcmi_flwr.wire.requests import Request

Losses = dict[str, Tensor]


class SeatRows(NamedTuple):
    records: Rows
    chosen: Mask  # U, for each of them
    trained: Rows  # those that it selects


@dataclass(frozen=True)
class Scorer:
    context: Context
    batch_size: int
    # Whether in eval mode the model draws no noise, keeps nothing and takes each record by itself.
    is_pure: bool

    def __call__(self, request: Request, seats: Sequence[SeatRows]) -> Losses:
        """Return each loss on the records of the request's seats, in order."""
        weights = self.context.tensor(request.weights)
        if self.context.study.scored == "shared" and self.is_pure:
            with self.context.model.task(weights):
                return self._losses(np.concatenate([rows.records for rows in seats]))
        pairs = zip(request.seats, seats, strict=True)
        return _joined([self._score_client(request, weights, seat, rows) for seat, rows in pairs])

    def _score_client(self, request: Request, weights: Tensor, seat: int, rows: SeatRows) -> Losses:
        context, study, model = self.context, self.context.study, self.context.model
        position = request.run, request.round, seat
        seed = integer(study.seed, Purpose.NOISE, *position)
        with model.task(weights, context.personal(request, None), seed):
            shared = self._losses(rows.records)
        if study.scored == "shared":
            return shared

        # Seen or unseen, a client adapts in the same way. Only where it starts from differs.
        rng = generator(study.seed, Purpose.ADAPTATION, *position)
        with model.task(weights, context.personal(request, seat), seed_of(rng)) as module:
            if study.model.personal:
                for name, parameter in module.named_parameters():
                    parameter.requires_grad &= model.layout.kinds[name] == "personal"
            if study.adapt:
                epochs = study.adapt if isinstance(study.adapt, int) else study.train.epochs
                local = context.local(request, seat, rows.trained, rng)
                context.adapt(replace(local, epochs=epochs, lr=study.train.lr))
            if study.model.personal and isinstance(study.adapt, int):
                # Shared buffers, such as BatchNorm's statistics, move without a gradient.
                write(model.layout.tensors(module, "shared"), weights)
            if study.evaluate.scores:  # only the adapted model's are stored
                del shared["scores"], shared["labels"]
            return self._losses(rows.records) | prefixed("shared.", shared)

    @torch.no_grad()
    def _losses(self, rows: Rows) -> Losses:
        module = self.context.model.module.eval()
        parts = np.split(rows, range(self.batch_size, len(rows), self.batch_size))
        batches = map(self.context.records.take, parts)
        return _joined([dict(self.context.objective(module, batch)) for batch in batches])


def _joined(parts: list[Losses]) -> Losses:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
