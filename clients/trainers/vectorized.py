"""The fast trainers for any model: `vmap` takes each step for all the tasks of a group."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.clients.augment import is_augmented
from fedcmi_flwr.clients.methods.local import is_full_batch
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache, MemoryEstimate
from fedcmi_flwr.clients.trainers.copies import Copies
from fedcmi_flwr.clients.trainers.descent import ELEMENTWISE, Descent
from fedcmi_flwr.clients.trainers.dropout import scrambled
from fedcmi_flwr.clients.trainers.group import PLAIN_KEYS, Group, Trained, Trainer, other_key
from fedcmi_flwr.clients.trainers.private import private_gradients
from fedcmi_flwr.clients.trainers.steps import padded_width, steps
from fedcmi_flwr.models.builtin import Network
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer

_IMPLEMENTED = {
    *PLAIN_KEYS,
    *("model.options", "model.losses", "optimizer.name", "optimizer.options", "train.clip"),
}
# The gain is in Python's time for each step. Past these, arithmetic and memory traffic outweigh it.
MOST_WEIGHTS = 100_000
MOST_LAYER_BYTES = 768 * 2**10  # a batch's activations, for the average layer
MOST_PRODUCTS = 5 * 10**6  # a batch's records times the weights
MOST_PRIVATE_PRODUCTS = 500_000  # there, each is a value in memory
MOST_BUILT_IN_PRODUCTS = 50_000  # against the built-in models' trainer, with a group for each size


class VectorizedTrainer(Trainer):
    name = "vectorized"
    is_ragged = True
    drops = True  # whether dropout is on: it is off while `check_vmap` compares

    def __init__(
        self, study: Study, model: NodeModel, recipe: Recipe, records: Records, cache: Cache
    ) -> None:
        self.study, self.model, self.objective = study, model, recipe.objective
        self.records = records

    @staticmethod
    def declines(study: Study, model: NodeModel, records: Records) -> str | None:
        if key := other_key(study, _IMPLEMENTED):
            return f"it does not implement {key}"
        if study.optimizer.name.lower() not in ELEMENTWISE:
            return "it is for those of torch's optimizers that treat each weight by itself"
        if study.autocasts or is_augmented(study):
            return "it implements neither bfloat16 nor augmentation"
        trained = [part for part in model.module.parameters() if part.requires_grad]
        if any(part.dtype != torch.float32 for part in trained):
            return "it is for weights in float32"
        for layer in model.module.modules():
            if isinstance(layer, nn.RNNBase | torch.jit.ScriptModule):
                return f"vmap cannot batch {type(layer).__name__}"
        return None

    @staticmethod
    def slows(study: Study, model: NodeModel, memory: MemoryEstimate, size: int) -> str | None:
        if any(isinstance(layer, nn.modules.conv._ConvNd) for layer in model.module.modules()):
            return "convolutions gain nothing from it"
        weights, batch = model.layout.size("shared"), _batch(study, size)
        if weights > MOST_WEIGHTS:
            return f"it gains nothing above {MOST_WEIGHTS:,} weights"
        layers = sum(not any(layer.children()) for layer in model.module.modules())
        most = MOST_PRIVATE_PRODUCTS if study.privacy.level == "record" else MOST_PRODUCTS
        if batch * memory.record > layers * MOST_LAYER_BYTES or batch * weights > most:
            return f"it gains nothing on batches of {batch:,} records with this model"
        return None

    @staticmethod
    def tasks_at_once(study: Study, memory: MemoryEstimate, width: int, *, each: bool) -> int:
        # A task's weights, their gradient, two of the optimizer's and the change.
        batch, weights = _batch(study, width), 5 * memory.shared
        weights += 2 * batch * memory.shared * (study.privacy.level == "record")
        return max(1, memory.budget // (batch * memory.record + weights))

    def __call__(self, group: Group) -> Trained:
        study, device, first = self.study, self.records.device, group.requests[0]
        # With the largest first, the tasks that have steps left are always the first.
        order = np.argsort([-len(task) for task in group.tasks], kind="stable")
        tasks = [group.tasks[index] for index in order]
        is_random = study.privacy.level == "record" or not is_full_batch(study.train, len(tasks[0]))
        rngs = group.generators(study.seed) if is_random else []
        rngs = [rngs[index] for index in order] if rngs else []
        by_task = np.stack([group.runs[order], self._positions(group)[order], np.argsort(order)])
        runs, positions, places = torch.from_numpy(by_task).to(device)

        with self.model.task(self.model.built["shared"], None, 0) as module, torch.no_grad():
            module.train()
            copies = Copies.of(self.model, self.objective, group.weights, runs)
            rate = study.train.rate(first.round, first.config.get("lr"))
            descent = Descent(study, copies.parameters, rate, first.config.get("proximal-mu", 0))
            losses: list[Tensor] = []
            for loss, gradients in self._gradients(copies, tasks, rngs, scrambled(positions) | 1):
                descent.drop_finished(len(loss))
                descent.step(gradients)
                losses = losses or [loss]
        update = copies.read().sub_(group.weights.index_select(0, runs))
        if len(tasks[0]) == len(tasks[-1]):
            return Trained(update, losses[0])
        return Trained(update.index_select(0, places), losses[0][places])

    def _gradients(
        self, copies: Copies, tasks: list[Rows], rngs: list[np.random.Generator], keys: Tensor
    ) -> Iterator[tuple[Tensor, Sequence[Tensor | None]]]:
        study, records, dropout_keys = self.study, self.records, keys if self.drops else None
        if study.privacy.level == "record":
            yield from private_gradients(study, copies, records, tasks, rngs, dropout_keys)
            return
        width = self.width(study, len(tasks[0])) if self.pads else None
        last = None
        for number, step in enumerate(steps(study.train, tasks, rngs, width)):
            if step is not last:  # full batches are gathered once
                last, flat = step, records.take(step.rows.ravel())
                shares = torch.from_numpy(step.shares).to(records.device)
            # Copies, since a model may write into its inputs.
            batch = {
                name: values.unflatten(0, shares.shape).clone() for name, values in flat.items()
            }
            live = slice(len(shares))
            yield copies.of_tasks(live).gradients(
                batch, shares, None if dropout_keys is None else dropout_keys[live], number
            )

    def _positions(self, group: Group) -> Rows:
        """Pack each task's seed, run, round and seat into the number that decides its dropout."""
        rounds = [
            _of_round(self.study.seed, request.run, request.round) for request in group.requests
        ]
        return np.array(rounds)[group.runs] << 31 | group.seats


class PaddedTrainer(VectorizedTrainer):
    """Clients of uneven size share its groups, with padding whose losses have no weight."""

    name = "padded"
    pads = True

    @staticmethod
    def declines(study: Study, model: NodeModel, records: Records) -> str | None:
        layers = model.module.train().modules()
        if any(
            isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in layers
        ):
            return "padding would enter BatchNorm's statistics"
        if study.privacy.level == "record":
            return "its batches are not private"
        return VectorizedTrainer.declines(study, model, records)

    @staticmethod
    def slows(study: Study, model: NodeModel, memory: MemoryEstimate, size: int) -> str | None:
        is_built_in = isinstance(model.module, Network) and not other_key(study, PLAIN_KEYS)
        if (
            is_built_in
            and _batch(study, size) * model.layout.size("shared") > MOST_BUILT_IN_PRODUCTS
        ):
            return "a built-in model this large is faster in its own trainer, a size at a time"
        return VectorizedTrainer.slows(study, model, memory, size)

    @staticmethod
    def width(study: Study, size: int) -> int:
        return padded_width(study.train, size)


@functools.lru_cache(maxsize=1024)
def _of_round(seed: int, run: int, round_: int) -> int:
    return integer(seed, Purpose.TASK, run, round_)


def _batch(study: Study, size: int) -> int:
    return size if study.train.batch_size == "full" else min(size, study.train.batch_size)
