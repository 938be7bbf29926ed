"""One point's model and records in one process: it turns requests into replies."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import recipe_of
from fedcmi_flwr.clients.scoring import Scorer, SeatRows
from fedcmi_flwr.clients.sizing import Cache, MemoryEstimate
from fedcmi_flwr.clients.trainers import TRAINERS
from fedcmi_flwr.clients.trainers.group import Group, Trained
from fedcmi_flwr.clients.trainers.vectorized import VectorizedTrainer
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Arrays, Reply, Request, Vector

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Part:
    """Those seats of a request that may share a group."""

    request: int
    places: Rows  # in the request's seats
    tasks: list[Rows]


@dataclass
class _Gathered:
    """What the groups have given for one request so far."""

    loss: Vector
    updates: list[tuple[Rows, Tensor]] = field(default_factory=list)  # with their places
    by_seat: dict[int, Arrays] = field(default_factory=dict)


@dataclass
class Worker:
    study: Study
    code: Mapping[str, Code]
    model: NodeModel
    records: Records
    seats_of: Callable[[Request], list[SeatRows]]
    cache: Cache
    trainer_name: str
    label_scale: float = 1.0  # what the label was divided by; losses are stored in its own units

    def __post_init__(self) -> None:
        study, model, records = self.study, self.model, self.records
        self.recipe = recipe_of(study, self.code, model, records)
        self.memory = MemoryEstimate.of(model, self.recipe.objective, records, self.cache.budget)
        self._kind = TRAINERS[self.trainer_name]
        self.trainer = self._kind(study, model, self.recipe, records, self.cache)
        is_proven, at_once = issubclass(self._kind, VectorizedTrainer), self.memory.records_at_once
        self._scorer = Scorer(study, model, self.recipe, records, at_once, is_proven)

    def train(self, requests: list[Request]) -> list[Reply]:
        return self._within_memory(lambda: self._train(requests))

    def evaluate(self, requests: list[Request]) -> list[Reply]:
        return self._within_memory(lambda: list(map(self._evaluate, requests)))

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                with self.model.borrowed():
                    return work()
            except torch.OutOfMemoryError:
                self.cache.budget //= 2
                self.cache.clear()
                if not self.memory.shrink():
                    raise

    def _evaluate(self, request: Request) -> Reply:
        seats = self.seats_of(request)
        losses = self._scorer(request, seats)
        scaled = {
            f"loss.{name}": values * self.label_scale**2 if name.endswith("squared") else values
            for name, values in losses.items()
        }
        record = torch.from_numpy(np.concatenate([seat.records for seat in seats]))
        return _reply({"record": record, **scaled}, {})

    def _train(self, requests: list[Request]) -> list[Reply]:
        device = self.records.device
        gathered = [_Gathered(np.zeros(len(request.seats), np.float32)) for request in requests]
        for parts in self._groups(requests):
            members = [requests[part.request] for part in parts]
            group = Group(
                requests=members,
                weights=torch.from_numpy(np.stack([r.weights for r in members])).to(device),
                runs=np.repeat(np.arange(len(parts)), [len(part.tasks) for part in parts]),
                seats=np.concatenate([np.take(requests[p.request].seats, p.places) for p in parts]),
                tasks=[task for part in parts for task in part.tasks],
            )
            _gather(group, self.trainer(group), parts, gathered)
        return list(map(self._finish, requests, gathered))

    def _finish(self, request: Request, gathered: _Gathered) -> Reply:
        update, loss = gathered.updates[0][1], torch.from_numpy(gathered.loss)
        if len(gathered.updates) > 1:
            places, parts = zip(*gathered.updates, strict=True)
            update = torch.cat(parts)[np.argsort(np.concatenate(places))]
        if self.study.train.centralized:  # one task stood for all the seats
            loss = loss[:1].repeat(len(loss))
        update = update if request.partial else update.float()
        return _reply({"update": update, "loss": loss}, gathered.by_seat)

    def _groups(self, requests: list[Request]) -> Iterator[list[_Part]]:
        """Yield parts of the same shape and settings, as many at a time as the memory allows."""
        alike, study, kind = defaultdict(list), self.study, self._kind
        for index, request in enumerate(requests):
            rows = self._rows(request)
            sizes, each = [len(task) for task in rows], request.reduce == "each"
            by_size = {size: kind.width(study, size) for size in set(sizes)}
            widths = np.array([by_size[size] for size in sizes])
            settings = request.round, request.reduce, json.dumps(request.config, default=repr)
            for width in sorted(set(by_size.values())):
                places = np.flatnonzero(widths == width)
                most = kind.tasks_at_once(study, self.memory, width, each=each)
                for share in np.array_split(places, math.ceil(len(places) / most)):
                    part = _Part(index, share, [rows[place] for place in share.tolist()])
                    alike[most, kind.is_ragged or share.size, width, settings].append(part)
        for (most, *_), parts in alike.items():
            group, count = list[_Part](), 0
            for part in parts:
                if count + len(part.tasks) > most:
                    yield group
                    group, count = [], 0
                group.append(part)
                count += len(part.tasks)
            yield group

    def _rows(self, request: Request) -> list[Rows]:
        """Return the records that each task trains on. No others reach a method."""
        tasks = [seat.trained for seat in self.seats_of(request)]
        return [np.concatenate(tasks)] if self.study.train.centralized else tasks


def _gather(group: Group, trained: Trained, parts: list[_Part], gathered: list[_Gathered]) -> None:
    """Add a group's results to its requests': each update, or their sum weighted by size."""
    for (run, seat), kept in trained.by_seat.items():
        gathered[parts[run].request].by_seat |= {seat: kept} if kept else {}
    update, losses = trained.update.flatten(0, -2), trained.loss.flatten().cpu().numpy()
    counts = [len(part.tasks) for part in parts]
    is_summed = len(update) < len(group.tasks)
    rows = [1] * len(parts) if is_summed else counts
    sizes = [
        len(task) for task in ([part.tasks[0] for part in parts] if is_summed else group.tasks)
    ]
    weights = torch.from_numpy(np.array(sizes, np.float64)).to(update.device)
    by_part = update.split(rows), weights.split(rows), np.split(losses, np.cumsum(counts)[:-1])
    for part, changes, weight, loss in zip(parts, *by_part, strict=True):
        gathered[part.request].loss[part.places] = loss
        updates = gathered[part.request].updates
        if group.each:
            updates.append((part.places, changes))
            continue
        wide = changes.double()
        total = wide.mul_(weight) if len(wide) == 1 else weight[None] @ wide
        if updates:
            updates[0][1].add_(total)
        else:
            updates.append((part.places[:1], total))


def _reply(values: dict[str, Tensor], by_seat: dict[int, Arrays]) -> Reply:
    """Make a reply. It flags divergence, so that the server can take any NaN for a fault."""
    arrays = {name: tensor.cpu().numpy() for name, tensor in values.items()}
    # A client's own state may well hold infinity, as the best loss so far does.
    read = [a for kept in by_seat.values() for k, a in kept.items() if not k.startswith("state.")]
    if all(np.isfinite(array).all() for array in (*arrays.values(), *read)):
        return Reply(arrays, by_seat)
    return Reply({name: np.zeros_like(array) for name, array in arrays.items()}, finite=False)
