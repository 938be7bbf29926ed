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
from fedcmi_flwr.clients.scoring import Rows, Scorer, SeatRows
from fedcmi_flwr.clients.sizing import Cache, MemoryEstimate
from fedcmi_flwr.clients.trainers import TRAINERS
from fedcmi_flwr.clients.trainers.group import Group
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Arrays, Reply, Request

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Part:
    """Those seats of a request that have equally many records."""

    request: int
    places: Rows  # in the request's seats
    rows: Rows  # [seat, record]


@dataclass
class _Gathered:
    """What the groups have given for one request so far."""

    loss: Tensor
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
    label_scale: float = 1.0

    def __post_init__(self) -> None:
        study, model, records = self.study, self.model, self.records
        self.recipe = recipe_of(study, self.code, model, records)
        self.memory = MemoryEstimate.of(model, self.recipe.objective, records, self.cache.budget)
        kind = next(kind for kind in TRAINERS if not kind.declines(study, model, records))
        self.trainer = kind(study, model, self.recipe, records, self.cache)
        self._scorer = Scorer(study, model, self.recipe, records, self.memory.records_at_once)
        # Our squared loss is stored in the label's own units.
        self._scale = 1.0 if study.model.losses else self.label_scale**2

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
            f"loss.{name}": own * self._scale if name.endswith("squared") else own
            for name, own in losses.items()
        }
        record = torch.from_numpy(np.concatenate([seat.records for seat in seats]))
        return _reply({"record": record, **scaled}, {})

    def _train(self, requests: list[Request]) -> list[Reply]:
        device = self.records.device
        gathered = [_Gathered(torch.zeros(len(own.seats), device=device)) for own in requests]
        for parts in self._groups(requests):
            own = [requests[part.request] for part in parts]
            group = Group(
                requests=own,
                weights=torch.from_numpy(np.stack([r.weights for r in own])).to(device),
                seats=np.stack([np.take(requests[p.request].seats, p.places) for p in parts]),
                rows=np.stack([part.rows for part in parts]),
            )
            trained = self.trainer(group)
            for (run, seat), kept in trained.by_seat.items():
                gathered[parts[run].request].by_seat |= {seat: kept} if kept else {}
            for part, update, loss in zip(parts, trained.update, trained.loss, strict=True):
                gathered[part.request].loss[part.places] = loss
                updates, size = gathered[part.request].updates, part.rows.shape[1]
                if group.each:
                    updates.append((part.places, update))
                elif updates:
                    updates[0][1].add_(update, alpha=size)
                else:
                    updates.append((part.places[:1], update.double().mul_(size)))
        return list(map(self._finish, requests, gathered))

    def _finish(self, request: Request, gathered: _Gathered) -> Reply:
        update, loss = gathered.updates[0][1], gathered.loss * self._scale
        if len(gathered.updates) > 1:
            places, parts = zip(*gathered.updates, strict=True)
            update = torch.cat(parts)[np.argsort(np.concatenate(places))]
        if self.study.train.centralized:  # one task stood for all the seats
            loss = loss[:1].repeat(len(loss))
        update = update if request.partial else update.float()
        return _reply({"update": update, "loss": loss}, gathered.by_seat)

    def _groups(self, requests: list[Request]) -> Iterator[list[_Part]]:
        """Parts of the same shape and settings, as many at a time as the memory allows."""
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            rows = self._rows(request)
            sizes = np.array([len(own) for own in rows])
            settings = request.round, request.reduce, json.dumps(request.config, default=repr)
            for size in np.unique(sizes).tolist():
                places = np.flatnonzero(sizes == size)
                most = self.memory.tasks_at_once(size, each=request.reduce == "each")
                for share in np.array_split(places, math.ceil(len(places) / most)):
                    part = _Part(index, share, np.array([rows[place] for place in share]))
                    alike[most // len(share), share.size, size, settings].append(part)
        for (together, *_), parts in alike.items():
            for start in range(0, len(parts), together):
                yield parts[start : start + together]

    def _rows(self, request: Request) -> list[Rows]:
        """The records that each task trains on. Nothing else of a client reaches a method."""
        tasks = [seat.trained for seat in self.seats_of(request)]
        return [np.concatenate(tasks)] if self.study.train.centralized else tasks


def _reply(values: dict[str, Tensor], by_seat: dict[int, Arrays]) -> Reply:
    """Divergence is said outright, so that the server can take any NaN for a faulty node."""
    arrays = {name: tensor.cpu().numpy() for name, tensor in values.items()}
    # A client's own state may well hold infinity, as the best loss so far does.
    read = [a for own in by_seat.values() for k, a in own.items() if not k.startswith("state.")]
    if all(np.isfinite(array).all() for array in (*arrays.values(), *read)):
        return Reply(arrays, by_seat)
    return Reply({name: np.zeros_like(array) for name, array in arrays.items()}, finite=False)
