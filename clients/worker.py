"""Turns one point's requests into replies, with as many tasks at a time as the memory allows."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.clients.scoring import Scorer, SeatRows
from fedcmi_flwr.clients.trainers import TRAINERS
from fedcmi_flwr.clients.trainers.group import Cache, Group, Part
from fedcmi_flwr.data.dataset import Grouping
from fedcmi_flwr.models.transfers import download, upload, wait
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import is_reference
from fedcmi_flwr.wire.requests import Arrays, Reply, Request, Setup

# On a CPU, larger groups only fall out of the caches. Dense layers are limited by memory traffic
# and want small groups; under convolutions, a large dense layer is shared by more clients.
# These do not follow the memory budget, since the size of a group shows in a round's last bit.
DENSE_CPU_BYTES, CONVOLUTION_CPU_BYTES = 96 * 2**20, 192 * 2**20


@dataclass
class Worker:
    context: Context
    setup: Setup
    seats_of: Callable[[Request], list[SeatRows]]
    cache: Cache
    # The mean and sd by which the label was standardized. Its own units are what is stored.
    label_scaling: tuple[float, ...] = (0.0, 1.0)
    groups: Mapping[str, Grouping] = field(default_factory=dict)

    def __post_init__(self) -> None:
        context, keys = self.context, self.context.study.model
        self.trainer = TRAINERS[self.setup.trainer](context, self.cache, pads=self.setup.pads)
        is_built_in = not (is_reference(keys.name) or keys.losses)
        self._is_pure = is_built_in or self.setup.trainer == "vectorized"  # see `check_vmap`
        self._record_bytes = context.measure_record_bytes()
        self._budget = self.cache.budget  # for a group, or a batch that is scored
        if context.device.type == "cpu":
            layers = context.model.module.modules()
            convolves = any(isinstance(layer, nn.Conv2d) for layer in layers)
            self._budget = CONVOLUTION_CPU_BYTES if convolves else DENSE_CPU_BYTES

    def train(self, requests: list[Request]) -> list[Reply]:
        """Train each request's seats, and reply with their updates."""
        return self._within_memory(lambda: self._train(requests))

    def evaluate(self, requests: list[Request]) -> list[Reply]:
        """Score each request's weights on all the records of its seats."""
        return self._within_memory(lambda: list(map(self._evaluate, requests)))

    def training_loss(self, request: Request) -> np.ndarray:
        """Return the mean loss of a request's weights on all that its one seat trains on."""
        context, (seat,), size = self.context, request.seats, self._scoring_batch
        rows, weights = self.seats_of(request)[0].trained, context.tensor(request.weights)
        batches = map(context.records.take, np.split(rows, range(size, len(rows), size)))
        task = context.model.task(weights, context.personal(request, seat))
        with context.model.borrowed(), task as module, torch.no_grad():
            losses = [context.objective.training_loss(module.eval(), batch) for batch in batches]
        return torch.cat(losses).mean()[None].cpu().numpy()

    @property
    def _scoring_batch(self) -> int:
        return max(1, self._budget // (2 * self._record_bytes))

    def _within_memory(self, work: Callable[[], list[Reply]]) -> list[Reply]:
        """Halve the budgets and start again whenever the device runs out of memory."""
        while True:
            try:
                with self.context.model.borrowed():
                    replies = work()
                wait(self.context.device)
                return list(map(_flag_overflow, replies))
            except torch.OutOfMemoryError:
                if self._budget <= self.trainer.task_bytes(1, self._record_bytes, each=False):
                    raise
                self._budget //= 2
                self.cache.budget //= 2
                self.cache.clear()

    def _evaluate(self, request: Request) -> Reply:
        seats = self.seats_of(request)
        losses = Scorer(self.context, self._scoring_batch, self._is_pure)(request, seats)
        mean, sd = self.label_scaling
        for name in losses:
            if name.endswith("squared"):
                losses[name] = losses[name] * sd**2
            elif name.endswith(("scores", "labels")) and (mean, sd) != (0, 1):
                losses[name] = mean + sd * losses[name].double()
        record, chosen, _ = (np.concatenate(rows) for rows in zip(*seats, strict=True))
        arrays = {f"loss.{name}": download(values) for name, values in losses.items()}
        groups = {f"group.{name}": codes[record] for name, (_, codes) in self.groups.items()}
        return Reply({"record": record, "chosen": chosen, **arrays, **groups})

    def _train(self, requests: list[Request]) -> list[Reply]:
        results = {request: _Result(request, self._tasks(request)) for request in requests}
        for group in self._groups(list(results.values())):
            updates, loss, kept = self.trainer(group)
            losses = loss.split(group.counts)
            for part, update, part_loss in zip(group.parts, updates, losses, strict=True):
                results[part.request].add(part.places, update, part_loss)
            for (request, seat), arrays in kept.items():
                results[request].by_seat[seat] = arrays
        return [result.reply() for result in results.values()]

    def _tasks(self, request: Request) -> list[Rows]:
        """Return the records that each task trains on. No others reach a method."""
        tasks = [seat.trained for seat in self.seats_of(request)]
        return [np.concatenate(tasks)] if request.pooled else tasks

    def _groups(self, results: list["_Result"]) -> Iterator[Group]:
        """Yield tasks of the same shape and settings, as many at a time as the memory allows."""
        alike, trainer = defaultdict(list), self.trainer
        for result in results:
            request, tasks = result.request, result.tasks
            settings = request.round, request.reduce, json.dumps(request.config, default=repr)
            by_size = {size: trainer.width(size) for size in set(map(len, tasks))}
            widths = np.array([by_size[len(rows)] for rows in tasks])
            for width in sorted(set(by_size.values())):
                places = np.flatnonzero(widths == width)
                size = trainer.task_bytes(width, self._record_bytes, each=request.reduce == "each")
                most = max(1, self._budget // size)
                for share in np.array_split(places, math.ceil(len(places) / most)):
                    part = Part(request, share, [tasks[place] for place in share.tolist()])
                    alike[most, trainer.is_ragged or share.size, width, settings].append(part)
        for (most, *_), parts in alike.items():
            group, count = list[Part](), 0
            for part in parts:
                if count + len(part.tasks) > most:
                    yield Group(group)
                    group, count = [], 0
                group.append(part)
                count += len(part.tasks)
            yield Group(group)


class _Result:
    """What the groups have given for one request so far."""

    def __init__(self, request: Request, tasks: list[Rows]) -> None:
        self.request, self.tasks = request, tasks
        self.by_seat: dict[int, Arrays] = {}
        self._losses: list[Tensor] = []
        self._updates: list[Tensor] = []
        self._places: list[Rows] = []

    def add(self, places: Rows, update: Tensor, loss: Tensor) -> None:
        self._losses.append(loss)
        self._places.append(places)
        if self._updates and self.request.reduce == "sum":
            self._updates[0] += update
        else:
            self._updates.append(update)

    def reply(self) -> Reply:
        request, update, loss = self.request, self._updates[0], self._losses[0]
        if len(self._places) > 1:
            order = upload(np.argsort(np.concatenate(self._places)), update.device)
            loss = torch.cat(self._losses)[order]
            update = torch.cat(self._updates)[order] if request.reduce == "each" else update
        loss = loss.float().expand(len(request.seats))  # one task may stand for all
        sent: Any = update  # it stays on the device if the weights do
        if not isinstance(request.weights, Tensor):
            sent = download(update if request.partial else update.float())
        return Reply({"update": sent, "loss": download(loss)}, self.by_seat)


def _flag_overflow(reply: Reply) -> Reply:
    """Flag divergence, so that the server can take any NaN for a fault."""
    arrays, by_seat = reply.arrays, reply.by_seat
    # A client's state may well hold infinity, as the best loss so far does.
    read = [a for kept in by_seat.values() for k, a in kept.items() if not k.startswith("state.")]
    # The server itself looks at what stays on the device.
    on_host = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    if all(np.isfinite(array).all() for array in (*on_host.values(), *read)):
        return reply
    zeros = {name: np.zeros_like(array) for name, array in on_host.items()}
    return Reply({**arrays, **zeros}, finite=False)
