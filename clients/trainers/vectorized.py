"""The fast trainer for any model: `vmap` takes each step for all the tasks of a group."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedcmi_flwr.clients.batches import batch_count, batch_size, poisson_batches, side_by_side
from fedcmi_flwr.clients.context import seed_of
from fedcmi_flwr.clients.methods.descent import Descent
from fedcmi_flwr.clients.methods.private import Chunk, draw_noise, private_gradients
from fedcmi_flwr.clients.trainers.group import Group, Trained, Trainer
from fedcmi_flwr.clients.trainers.rewrites import NARROW, Rewrites, scrambled
from fedcmi_flwr.models.objective import WithLoss
from fedcmi_flwr.models.records import Batch
from fedcmi_flwr.models.transfers import upload, upload_all
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.seeds import Purpose, integer

FUSED = ("sgd", "adam", "adamw")
Copies = dict[str, Tensor]  # each task's shared tensors by name, [task, ...]
Gradients = tuple[Tensor, Sequence[Tensor | None]]  # each task's loss; by parameter, if it is used
_integer = functools.lru_cache(maxsize=1024)(integer)  # a round's groups ask for the same ones


class VectorizedTrainer(Trainer):
    """With `pads`, clients of uneven size share a group, by padding whose losses have no weight."""

    is_ragged = True
    drops = True  # whether dropout is on: it is off while `check_vmap` compares

    def width(self, size: int) -> int:
        """Pad to the next of 8, 16, 32, 64, 96, 128, 192 and so on, up to the largest batch.

        It depends on the task alone, so that its group has no say in the positions of its dropout.
        """
        if not self.pads:
            return size
        power, most = max(8, 1 << (size - 1).bit_length()), self.context.study.train.batch_size
        width = 3 * power // 4 if power > 64 and 4 * size <= 3 * power else power
        return width if most == "full" else min(width, most + 1)

    def task_bytes(self, width: int, record_bytes: int, *, each: bool) -> int:
        study, weights = self.context.study, 4 * len(self.context.model.weights)
        if study.privacy.level == "record":  # each record then has weights and a gradient
            record_bytes += 2 * weights
        # A task's weights, their gradient, two of the optimizer's and the change.
        return batch_size(study.train, width) * record_bytes + 5 * weights

    def __call__(self, group: Group) -> Trained:
        context, study = self.context, self.context.study
        sizes = np.array([len(rows) for rows in group.tasks])
        # With the largest first, the tasks that have steps left are always the first.
        order = np.argsort(-sizes, kind="stable")
        is_private = study.privacy.level == "record"
        rngs = []
        if is_private or batch_count(study.train, sizes.max()) > 1:
            rngs = group.generators(study.seed)
            rngs = [rngs[index] for index in order]
        parts = np.repeat(np.arange(len(group.parts)), group.counts)
        by_task = np.stack([parts[order], self._positions(group)[order], np.argsort(order), sizes])
        origins, positions, places, shares = upload(by_task, context.device)
        keys = scrambled(positions) | 1 if self.drops else None
        weights, tasks = group.weights(context.device), [group.tasks[index] for index in order]

        with context.model.task(), torch.no_grad():
            copies = self._copies(weights, origins)
            descent, losses = self._descent(group, copies), list[Tensor]()
            steps = self._private_steps if is_private else self._steps
            for loss, gradients in steps(copies, tasks, rngs, keys):
                descent.drop_finished(len(loss))
                for parameter, gradient in zip(descent.parameters, gradients, strict=True):
                    # Fused kernels read memory in order, whatever a tensor's strides.
                    parameter.grad = None if gradient is None else gradient.contiguous()
                descent.step()
                losses = losses or [loss]

        changes, loss = weights.new_empty(len(tasks), weights.shape[1]), losses[0]
        for name, place in context.model.layout.split(changes).items():
            place.copy_(self._turned(name, copies[name]))
        changes -= weights.index_select(0, origins)
        if sizes.min() < sizes.max():
            changes, loss = changes.index_select(0, places), loss[places]
        updates: Sequence[Tensor] = changes.split(group.counts)
        if not group.each:
            pairs = zip(shares.double().split(group.counts), updates, strict=True)
            updates = [share[None] @ change.double() for share, change in pairs]
        return Trained(updates, loss, {})

    def _copies(self, weights: Tensor, origins: Tensor) -> Copies:
        """Give each task the row of `weights` that `origins` names. Frozen tensors stay single."""
        model, copies = self.context.model, {}
        built = model.layout.tensors(model.module, "shared")
        for (name, part), like in zip(model.layout.split(weights).items(), built, strict=True):
            part = (part if like.is_floating_point() else part.round()).to(like.dtype)
            copies[name] = self._turned(name, part).contiguous().index_select(0, origins)
        return copies

    def _descent(self, group: Group, copies: Copies) -> Descent:
        context, rate = self.context, self.context.rate(group.request)
        parameters = [copies[name].detach() for name in context.model.layout.optimized]
        optimizer = None
        if context.make_optimizer:
            fuses = context.study.optimizer.name.lower() in FUSED and context.device.type != "meta"
            options = {"fused": True, "foreach": None, "differentiable": False} if fuses else {}
            optimizer = context.make_optimizer(parameters, rate, **options)
        config = group.request.config
        return Descent(context.study, parameters, optimizer, rate, config, len(group.tasks))

    def _steps(
        self,
        copies: Copies,
        tasks: list[Rows],
        rngs: list[np.random.Generator],
        keys: Tensor | None,
    ) -> Iterator[Gradients]:
        width, last = self.width(len(tasks[0])) if self.pads else None, None
        steps = list(side_by_side(self.context.study.train, tasks, rngs, width))
        uploaded = (upload_all(field, self.context.device) for field in zip(*steps, strict=True))
        for number, (step, rows, shares) in enumerate(zip(steps, *uploaded, strict=True)):
            if step is not last:  # full batches are gathered once
                last, flat = step, self.context.records.take(rows.flatten())
            # Copies, since a model may write into its inputs.
            batch = {name: part.unflatten(0, shares.shape).clone() for name, part in flat.items()}
            live = {name: tensor[: len(shares)] for name, tensor in copies.items()}
            live_keys = None if keys is None else keys[: len(shares)]
            yield self._gradients(live, batch, shares, live_keys, number)

    def _private_steps(
        self,
        copies: Copies,
        tasks: list[Rows],
        rngs: list[np.random.Generator],
        keys: Tensor | None,
    ) -> Iterator[Gradients]:
        """Yield DP-SGD's gradients. Each sampled record gets a copy of its task's model."""
        context, rows, size = self.context, np.stack(tasks), len(tasks[0])
        noises = self.noise([seed_of(rng) for rng in rngs])
        by_task = [poisson_batches(context.study.train, size, rng) for rng in rngs]
        for number, batches in enumerate(zip(*by_task, strict=True)):
            noise = [self._turned(name, part).contiguous() for name, part in next(noises).items()]
            counts, chunks = list(map(len, batches)), list[Chunk]()
            if any(counts):
                sampled = np.stack([np.arange(len(tasks)).repeat(counts), np.concatenate(batches)])
                task, place = upload(sampled, context.device)
                flat = context.records.take(rows[*sampled])
                losses, gradients = self._gradients(
                    {name: tensor[task] for name, tensor in copies.items()},
                    {name: values[:, None] for name, values in flat.items()},
                    noise[0].new_ones(len(task), 1),
                    None if keys is None else scrambled(keys[task].long() << 32 | place) | 1,
                    number,
                )
                chunks.append((task, losses, gradients))
            yield private_gradients(context.study, size, noise, chunks)

    def noise(self, seeds: list[int]) -> Iterator[Copies]:
        """Yield standard normal values for each step. A GPU hashes them for all tasks at once."""
        model, device = self.context.model, self.context.device
        shapes, built = model.layout.optimized, dict(model.module.named_parameters())
        if device.type == "cpu":
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            while True:
                yield {name: draw_noise(built[name], generators) for name in shapes}
        size, sizes = model.layout.optimized_size, [built[name].numel() for name in shapes]
        # Each task reads SplitMix64's one long stream from a random place of its own.
        places = [np.random.default_rng(seed).integers(2**62, size=1) for seed in seeds]
        starts = upload(np.stack(places), device)
        for first in itertools.count(0, size):
            bits = scrambled(starts + torch.arange(first, first + size, device=device))
            parts = torch.special.ndtri((bits.double() + 0.5) / 2**32 + 0.5).float().split(sizes, 1)
            pairs = zip(shapes, parts, strict=True)
            yield {name: part.view(len(seeds), *shapes[name]) for name, part in pairs}

    def _gradients(
        self, copies: Copies, batch: Batch, shares: Tensor, keys: Tensor | None, step: int
    ) -> Gradients:
        """Return each task's loss and gradients. Its buffers move as they would alone.

        Args:
            batch: [task, record, ...]
            shares: [task, record], the weight of each record's loss.
            keys: [task], for dropout. Without them there is none.
        """
        model = self.context.model
        whole = WithLoss(model.module, self.context.objective)
        leaves = {name: copies[name].detach().requires_grad_() for name in model.layout.optimized}

        def losses(tensors: Copies, batch: Batch, key: Tensor | None) -> tuple[Tensor, Copies]:
            given = {f"model.{name}": self._turned(name, part) for name, part in tensors.items()}
            left = dict(given)  # where `functional_call` puts a buffer that a layer replaces
            with Rewrites(key, step):
                record_losses = functional_call(whole, left, (batch,))
            return record_losses, {name: t for name, t in left.items() if t is not given[name]}

        each = vmap(losses, in_dims=(0, 0, None if keys is None else 0), randomness="error")
        with torch.enable_grad():
            record_losses, replaced = each(copies | leaves, batch, keys)
        gradients = torch.autograd.grad(
            record_losses, [*leaves.values()], shares, allow_unused=True
        )
        for name, values in replaced.items():
            copies[name.removeprefix("model.")].copy_(values)
        return (record_losses * shares).sum(1), gradients

    def _turned(self, name: str, tensor: Tensor) -> Tensor:
        """Transpose a wide dense weight. Held so, as its gradient comes, it spares a copy."""
        return tensor.mT if name in self._wide_weights else tensor

    @functools.cached_property
    def _wide_weights(self) -> set[str]:
        return {
            f"{name}.weight".removeprefix(".")
            for name, layer in self.context.model.module.named_modules()
            if type(layer) is nn.Linear and layer.out_features >= NARROW
        }

    def _positions(self, group: Group) -> Rows:
        """Pack each task's seed, run, round and seat into the number that decides its dropout."""
        seed, round_ = self.context.study.seed, group.request.round
        rounds = [_integer(seed, Purpose.TASK, part.request.run, round_) for part in group.parts]
        seats = np.concatenate([part.seats for part in group.parts])
        return np.repeat(rounds, group.counts) << 31 | seats
