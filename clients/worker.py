"""One point's model and records in one process: it turns orders into answers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcmi_flwr.clients.records import Records
from fedcmi_flwr.clients.sizing import Cache, MemoryEstimate
from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.group import Group, Trainer
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer
from fedcmi_flwr.models.builtin import Network
from fedcmi_flwr.models.layout import State
from fedcmi_flwr.models.loader import seeded
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer
from fedcmi_flwr.wire.requests import Reply, Request

Rows = NDArray[np.int64]
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Seat:
    records: Rows
    trained: Rows  # those that U selects


@dataclass(frozen=True)
class _Part:
    """Those seats of an order that have equally many records."""

    order: int
    places: Rows  # in the order's seats
    rows: Rows  # [seat, record]


def choose_trainer(study: Study, model: nn.Module, records: Records, cache: Cache) -> Trainer:
    if study.privacy.level == "record":
        from fedcmi_flwr.clients.private import PrivateTrainer

        return PrivateTrainer(study, model, records)
    if type(model) is Network:
        # With a fraction of the clients, each round's groups are new.
        return BatchedTrainer(
            study, model, records, cache if study.train.fraction == 1 else Cache(0)
        )
    return SequentialTrainer(study, model, records)


class Worker:
    def __init__(
        self, study: Study, population: Population, model: nn.Module, records: Records, cache: Cache
    ) -> None:
        self.study, self.population, self.records = study, population, records
        self.model = model.to(records.device)
        self.state = State(self.model)
        self.trainer = choose_trainer(study, self.model, records, cache)
        self.footprint = MemoryEstimate.of(self.model, records, cache.budget)
        self._memo = cache
        self._seats: dict[tuple[int, int], _Seat] = {}  # by run and seat

    def forget_runs(self) -> None:
        self._seats.clear()

    def train(self, orders: list[Request]) -> list[Reply]:
        return self._within_memory(lambda: self._train(orders))

    def evaluate(self, order: Request) -> Reply:
        """The losses of the order's weights on all the records of its seats."""
        return self._within_memory(lambda: self._evaluate(order))

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                self._memo.budget //= 2
                self._memo.clear()
                if not self.footprint.shrink():
                    raise

    @torch.no_grad()
    def _evaluate(self, order: Request) -> Reply:
        records = [seat.records for seat in self._seats_of(order)]
        self.state.write(self._tensor([order])[0])
        self.model.eval()
        if type(self.model) is Network:
            parts = self._losses(np.concatenate(records))
        else:  # a user's model may draw noise outside training too
            parts = []
            for seat, rows in zip(order.seats, records, strict=True):
                seed = integer(self.study.seed, Purpose.NOISE, order.run, order.round, seat)
                with seeded(seed, self.records.device):
                    parts += self._losses(rows)
        losses = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return {"record": np.concatenate(records), **_answer(losses)}

    def _losses(self, rows: Rows) -> list[dict[str, Tensor]]:
        size = self.footprint.records_at_once()
        batches = (self.records.take(rows[at : at + size]) for at in range(0, len(rows), size))
        return [self.records.losses(self.model(x), y) for x, y in batches]

    def _train(self, orders: list[Request]) -> list[Reply]:
        updates: list[list[tuple[Rows, Tensor]]] = [[] for _ in orders]
        losses = [torch.zeros(len(order.seats), device=self.records.device) for order in orders]
        for parts in self._groups(orders):
            first = orders[parts[0].order]
            group = Group(
                weights=self._tensor([orders[part.order] for part in parts]),
                rows=np.stack([part.rows for part in parts]),
                runs=[orders[part.order].run for part in parts],
                seats=np.stack([np.take(orders[part.order].seats, part.places) for part in parts]),
                round=first.round,
                rate=self.study.train.rate(first.round, first.lr),
                proximal_mu=first.proximal_mu,
                each=first.reduce == "each",
            )
            trained = self.trainer(group)
            for part, update, loss in zip(parts, trained.update, trained.loss, strict=True):
                pieces = updates[part.order]
                losses[part.order][part.places] = loss
                if group.each:
                    pieces.append((part.places, update))
                elif pieces:
                    pieces[0][1].add_(update, alpha=part.rows.shape[1])
                else:
                    pieces.append((part.places[:1], update.double().mul_(part.rows.shape[1])))
        return [self._finish(*own) for own in zip(orders, updates, losses, strict=True)]

    def _finish(self, order: Request, pieces: list[tuple[Rows, Tensor]], loss: Tensor) -> Reply:
        update = pieces[0][1]
        if len(pieces) > 1:
            places, parts = zip(*pieces, strict=True)
            update = torch.cat(parts)[np.argsort(np.concatenate(places))]
        if self.study.train.centralized:  # one task stood for all the seats
            loss = loss[:1].repeat(len(loss))
        loss = loss * self.records.label_scale**2
        return _answer({"update": update if order.partial else update.float(), "loss": loss})

    def _groups(self, orders: list[Request]) -> Iterator[list[_Part]]:
        """Parts of the same shape and settings, as many at a time as the footprint allows."""
        alike = defaultdict(list)
        for index, order in enumerate(orders):
            rows = self._rows(order)
            sizes = np.array([len(own) for own in rows])
            for size in np.unique(sizes).tolist():
                places = np.flatnonzero(sizes == size)
                most = self.footprint.tasks_at_once(size, each=order.reduce == "each")
                for share in np.array_split(places, math.ceil(len(places) / most)):
                    key = (most // len(share), share.size, size, order.round, order.reduce)
                    part = _Part(index, share, np.array([rows[place] for place in share]))
                    alike[*key, order.lr, order.proximal_mu].append(part)
        for (together, *_), parts in alike.items():
            for start in range(0, len(parts), together):
                yield parts[start : start + together]

    def _rows(self, order: Request) -> list[Rows]:
        """The records that each task trains on. Nothing else of a client reaches a trainer."""
        tasks = [seat.trained for seat in self._seats_of(order)]
        return [np.concatenate(tasks)] if self.study.train.centralized else tasks

    def _seats_of(self, order: Request) -> list[_Seat]:
        run = order.run
        if new := [seat for seat in order.seats if (run, seat) not in self._seats]:
            records = self.population.records(sampler(self.study).draw(run), new)
            for seat, rows in zip(new, records, strict=True):
                trained = rows[sampler(self.study).selected(run, seat, len(rows))]
                self._seats[run, seat] = _Seat(rows, trained)
        return [self._seats[run, seat] for seat in order.seats]

    def _tensor(self, orders: list[Request]) -> Tensor:
        return torch.from_numpy(np.stack([o.weights for o in orders])).to(self.records.device)


def _answer(values: dict[str, Tensor]) -> Reply:
    """Divergence is said outright, so that the server can take any NaN for a faulty node."""
    arrays = {name: tensor.cpu().numpy() for name, tensor in values.items()}
    finite = all(np.isfinite(array).all() for array in arrays.values())
    arrays = arrays if finite else {name: np.zeros_like(array) for name, array in arrays.items()}
    return {**arrays, "finite": np.array(finite, np.int64)}  # 8 bytes, so later arrays are aligned
