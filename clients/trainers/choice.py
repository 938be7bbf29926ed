"""Which trainer a point gets. It follows from the study and its data, and never from a timing."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import recipe_of
from fedcmi_flwr.clients.sizing import MemoryEstimate
from fedcmi_flwr.clients.trainers import TRAINERS
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.vectorized import VectorizedTrainer
from fedcmi_flwr.clients.trainers.vmap_check import check_vmap
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study


@dataclass(frozen=True)
class Choice:
    reasons: dict[str, str | None]  # why each trainer is not used, if so, the fastest first
    pads: bool = False

    @property
    def trainer(self) -> str:
        return next(name for name, why in self.reasons.items() if why is None)

    def kept_to(self, name: str) -> "Choice":
        """Choose the trainer that a ledger began with, unless that declines."""
        if self.reasons.get(name, "") is not None:
            return self
        other = f"the ledger began with {name}"
        return Choice(
            {trainer: why or other for trainer, why in self.reasons.items()} | {name: None}
        )

    @property
    def declined(self) -> list[str]:
        faster = list(self.reasons)[: list(self.reasons).index(self.trainer)]
        return [f"{name}: {self.reasons[name]}" for name in faster]


def choose(
    study: Study, code: Mapping[str, Code], model: NodeModel, records: Records, sizes: Rows
) -> Choice:
    """Ask each trainer whether it can and should train this study, whose tasks have `sizes`."""
    recipe = recipe_of(study, code, model, records)
    memory = MemoryEstimate.of(model, recipe.objective, records, 0)
    is_tested = not BatchedTrainer.declines(study, model, records)  # since all of it is ours
    reasons: dict[str, str | None] = {}
    for name, kind in TRAINERS.items():
        if kind.pads and sizes.min() == sizes.max():
            continue
        with model.borrowed():
            why = kind.declines(study, model, records)
        why = why or kind.slows(study, model, memory, int(np.median(sizes)))
        if not why and not is_tested and issubclass(kind, VectorizedTrainer):
            why = check_vmap(kind, study, model, recipe, records)
        reasons[name] = why
    return Choice(reasons)
