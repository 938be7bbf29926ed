"""The fast trainer for built-in models: all the tasks of a group take each step together."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcmi_flwr.clients.augment import augment, is_augmented
from fedcmi_flwr.clients.methods.local import autocast, epoch, is_full_batch
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.trainers.group import PLAIN_KEYS, Group, Trained, Trainer, other_key
from fedcmi_flwr.clients.trainers.layers import Copied, Factored, First, Layer, Picked, pick
from fedcmi_flwr.clients.trainers.trunks import Trunk
from fedcmi_flwr.models.builtin import Network
from fedcmi_flwr.models.losses import classes_first, cross_entropy, squared
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import Study


@dataclass(frozen=True)
class _Inputs:
    """What a group's tasks have in every round."""

    x: Tensor
    y: Tensor
    kernel: Tensor | None  # x x' + 1, where the first layer is cheaper through it

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if tensor is not None)


class BatchedTrainer(Trainer):
    name = "batched"

    def __init__(
        self, study: Study, model: NodeModel, recipe: Recipe, records: Records, cache: Cache
    ) -> None:
        assert isinstance(model.module, Network)
        self.study, self.model, self.records = study, model.module, records
        self.shapes, self.sizes = model.layout.optimized, model.layout.sizes("shared")
        # With a fraction of the clients, each round's groups are new.
        self.cache = cache if study.train.fraction == 1 else Cache(0)
        # On a CPU, convolutions grouped over clients are slower than one client after another.
        self.vectorize = records.device.type != "cpu"

    @staticmethod
    def declines(study: Study, model: NodeModel, records: Records) -> str | None:
        if study.model.name not in ("linear", "mlp", "mnist-cnn", "cifar-cnn"):
            return "it is for the built-in dense and convolutional models"
        if records.schema.task not in ("classes", "regression") or records.schema.more:
            return "it is for classes or regression on one array"
        if study.privacy.level == "record":
            return "it has no gradients of single records"
        if key := other_key(study, PLAIN_KEYS):
            return f"it does not implement {key}"
        return None

    @torch.no_grad()
    def __call__(self, group: Group) -> Trained:
        runs, clients, size = group.rows.shape
        rows = group.rows.reshape(runs * clients, size)
        inputs = self.cache.get((self, size, rows.tobytes()), lambda: self._inputs(rows))
        x, y = inputs.x, inputs.y
        trunk, layers = self._copies(group, inputs)
        config = group.requests[0].config
        rate = self.study.train.rate(group.requests[0].round, config.get("lr"))
        proximal = rate * config.get("proximal-mu", 0)
        is_random = is_augmented(self.study) or not is_full_batch(self.study.train, size)
        rngs = group.generators(self.study.seed) if is_random else []
        loss = None

        for batch in self._batches(size, rngs):
            a = x if isinstance(layers[0], First) else pick(x, batch)
            if trunk:
                a = augment(a, rngs) if is_augmented(self.study) else a
                with autocast(self.study, a.device):
                    a = trunk.forward(a)
            hidden = []
            for layer in layers[:-1]:
                hidden.append(a := layer.forward(a, batch).relu_())
            outputs, labels = layers[-1].forward(a, batch), pick(y, batch)
            if loss is None:
                loss = (squared if y.is_floating_point() else cross_entropy)(outputs, labels).mean(
                    1
                )

            step = _output_gradient(outputs, labels).mul_(-rate / outputs.shape[1])
            for layer, active in zip(layers[:0:-1], hidden[::-1], strict=True):
                below = layer.backward(step)
                layer.descend(step, proximal)
                step = torch.ops.aten.threshold_backward(below, active, 0, grad_input=below)
            if trunk:
                trunk.descend(layers[0].backward(step), proximal)
            layers[0].descend(step, proximal)

        assert loss is not None
        parts: list[Trunk | Layer] = [trunk, *layers] if trunk else [*layers]
        update = torch.cat([c.flatten(1) for part in parts for c in part.update(group.each)], dim=1)
        return Trained(update.unflatten(0, (runs, -1)), loss.view(runs, clients))

    def _inputs(self, rows: NDArray[np.int64]) -> _Inputs:
        batch = self.records.take(rows.ravel())
        x, y = batch["x"].float().unflatten(0, rows.shape), batch["y"].unflatten(0, rows.shape)
        if self.model.trunk is not None:
            return _Inputs(x, y, None)
        x, (outputs, inputs) = x.flatten(2), self.shapes["dense.0.weight"]
        few = rows.shape[1] <= min(inputs, 4 * outputs)
        return _Inputs(x, y, (x @ x.mT).add_(1) if few else None)

    def _copies(self, group: Group, given: _Inputs) -> tuple[Trunk | None, list[Layer]]:
        """Copy the model's parts, each in the form that is cheapest for this many records."""
        runs, clients, size = group.rows.shape
        flat = group.weights.split(self.sizes, dim=1)
        named = {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self.shapes.items(), flat, strict=True)
        }
        trunk = None
        if self.model.trunk is not None:
            weights = {
                name: named[f"trunk.{name}"] for name, _ in self.model.trunk.named_parameters()
            }
            trunk = Trunk(self.model.trunk, weights, clients, vectorize=self.vectorize)
        visits = size * self.study.train.epochs
        layers: list[Layer] = []
        for place in range(len(self.model.dense)):
            weight, bias = named[f"dense.{place}.weight"], named[f"dense.{place}.bias"]
            _, outputs, inputs = weight.shape
            if place == 0 and given.kernel is not None:
                layers.append(First(weight, bias, given.x, given.kernel))
            elif 2 * visits * (inputs + outputs) < inputs * outputs:
                layers.append(Factored(weight, bias, runs * clients, visits))
            else:
                layers.append(Copied(weight, bias, clients))
        return trunk, layers

    def _batches(self, size: int, rngs: list[np.random.Generator]) -> list[Picked]:
        train = self.study.train
        if is_full_batch(train, size):
            return [None] * train.epochs
        orders = (
            [rows for _ in range(train.epochs) for rows in epoch(train, size, rng)] for rng in rngs
        )
        steps = zip(*orders, strict=True)
        return [torch.from_numpy(np.stack(step)).to(self.records.device) for step in steps]


def _output_gradient(outputs: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of each record's training loss with respect to its outputs."""
    if y.is_floating_point():
        return outputs.sub_(y).mul_(2)
    probabilities = classes_first(outputs).softmax(1)
    return probabilities.scatter_add_(
        1, y[:, None], probabilities.new_full(y[:, None].shape, -1)
    ).mT
