"""The fast trainer for built-in models: all the tasks of a group take each step together."""

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.augment import augment, is_augmented
from fedcmi_flwr.clients.batches import batch_count, side_by_side
from fedcmi_flwr.clients.methods.local import autocast
from fedcmi_flwr.clients.trainers.group import Group, Trained, Trainer
from fedcmi_flwr.clients.trainers.layers import Copied, Factored, First, Layer, Picked, Trunk, pick
from fedcmi_flwr.models.losses import classes_first, cross_entropy, squared
from fedcmi_flwr.models.transfers import upload_all
from fedcmi_flwr.sampling.partitions import Rows


class BatchedTrainer(Trainer):
    """Plain SGD on a `Network`, with the gradients of its dense layers written out."""

    @torch.no_grad()
    def __call__(self, group: Group) -> Trained:
        study, size = self.context.study, len(group.tasks[0])
        rows = np.concatenate(group.tasks).reshape(-1, size)
        if study.train.fraction == 1:  # or else each round's groups are new
            x, y, *kernel = self.cache.get((self, size, rows.tobytes()), lambda: self._inputs(rows))
        else:
            x, y, *kernel = self._inputs(rows)
        trunk, layers = self._copies(group, x, kernel)
        rate = self.context.rate(group.request)
        proximal = rate * group.request.config.get("proximal-mu", 0)
        is_random = is_augmented(study) or batch_count(study.train, size) > 1
        rngs = group.generators(study.seed) if is_random else []
        losses: list[Tensor] = []

        for batch in self._batches(size, rngs):
            a = x if kernel else pick(x, batch)
            if trunk:
                a = augment(a, rngs) if is_augmented(study) else a
                with autocast(study, a.device):
                    a = trunk.forward(a, batch)
            hidden = []
            for layer in layers[:-1]:
                hidden.append(a := layer.forward(a, batch).relu_())
            outputs, labels = layers[-1].forward(a, batch), pick(y, batch)
            if not losses:
                loss = squared if y.is_floating_point() else cross_entropy
                losses.append(loss(outputs, labels).mean(1))

            step = _output_gradient(outputs, labels).mul_(-rate / outputs.shape[1])
            for layer, active in zip(layers[:0:-1], hidden[::-1], strict=True):
                below = layer.backward(step)
                layer.descend(step, proximal)
                step = torch.ops.aten.threshold_backward(below, active, 0, grad_input=below)
            if trunk:
                trunk.descend(layers[0].backward(step), proximal)
            layers[0].descend(step, proximal)

        parts = [trunk, *layers] if trunk else layers
        update = torch.cat([c.flatten(1) for part in parts for c in part.update(group.each)], dim=1)
        if group.each:
            return Trained(update.split(group.counts), losses[0], {})
        return Trained([total.double().mul_(size) for total in update.split(1)], losses[0], {})

    def _inputs(self, rows: Rows) -> list[Tensor]:
        """Return x, y, and the kernel x x' + 1 where the first layer is cheaper through it."""
        batch, model = self.context.records.take(rows.ravel()), self.context.model
        x, y = batch["x"].float().unflatten(0, rows.shape), batch["y"].unflatten(0, rows.shape)
        if model.module.trunk is not None:
            return [x, y]
        x, (outputs, inputs) = x.flatten(2), model.layout.shapes["dense.0.weight"]
        return [x, y, (x @ x.mT).add_(1)] if rows.shape[1] <= min(inputs, 4 * outputs) else [x, y]

    def _copies(
        self, group: Group, x: Tensor, kernel: list[Tensor]
    ) -> tuple[Trunk | None, list[Layer]]:
        """Copy the model's parts, each in the form that is cheapest for this many records."""
        model, clients = self.context.model, group.counts[0]
        named = model.layout.split(group.weights(x.device))
        dense = [tensor for name, tensor in named.items() if name.startswith("dense.")]
        visits = x.shape[1] * self.context.study.train.epochs
        layers: list[Layer] = []
        for weight, bias in zip(dense[::2], dense[1::2], strict=True):
            _, outputs, inputs = weight.shape
            if kernel and not layers:
                layers.append(First([weight, bias], x, kernel[0]))
            elif 2 * visits * (inputs + outputs) < inputs * outputs:
                layers.append(Factored([weight, bias], len(x), visits))
            else:
                layers.append(Copied([weight, bias], clients))
        if convolutions := list(named.values())[: -len(dense)]:
            return Trunk(convolutions, clients, model.module.get_submodule("trunk")), layers
        return None, layers

    def _batches(self, size: int, rngs: list[np.random.Generator]) -> list[Picked]:
        train = self.context.study.train
        if batch_count(train, size) == 1:
            return [None] * train.epochs
        steps = side_by_side(train, [np.arange(size)] * len(rngs), rngs)
        return list(upload_all([step.rows for step in steps], self.context.device))


def _output_gradient(outputs: Tensor, y: Tensor) -> Tensor:
    """Return the gradient of each record's training loss with respect to its outputs."""
    if y.is_floating_point():
        return outputs.sub_(y).mul_(2)
    probabilities, labels = classes_first(outputs).softmax(1), y[:, None]
    return probabilities.scatter_add_(1, labels, probabilities.new_full(labels.shape, -1)).mT
