"""A process that hosts clients: many in a simulation, one on a real node."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

from fedcmi_flwr.clients.devices import claim_gpu, exact_convolutions, gpus_for, within_cores
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.scoring import SeatRows
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.models.fingerprint import agree_on_node, fingerprint
from fedcmi_flwr.models.loader import build_model, model_key
from fedcmi_flwr.models.records import Records, passes_labels
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.sampling.summaries import digest
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Reply, Request, Setup


class Node:
    def __init__(self, job: Job, catalog: Catalog, processes: int = 1) -> None:
        """`processes` share this machine's memory budget."""
        self.job, self.catalog, self.gpus = job, catalog, gpus_for(job.options)
        self.device = torch.device("cuda:0" if self.gpus.count else "cpu")
        budget = int(job.options.memory * 2**30 / 2 / processes)  # the server has the other half
        if self.device.type == "cuda":
            budget = claim_gpu(job.options.gpus_per_client or 1.0)
        self._cache = Cache(budget // 2)  # and as much again for the group in training
        self._stack: Sequence[Sequence[int]] = ()
        self._workers: dict[tuple[int, int], Worker] = {}  # by point, and the model's draw
        self._models: dict[tuple[str, int, str], NodeModel] = {}
        self._records: dict[tuple[str, bool], Records] = {}  # by the data's hash and units
        self._seats: dict[tuple[int, int, int], SeatRows] = {}  # by point, run and seat

    @within_cores()
    @exact_convolutions()
    def reply(self, requests: list[Request], *, training: bool) -> list[Reply]:
        alike = defaultdict(list)
        for request in requests:
            alike[request.point, request.setup.draw].append(request)
        replies: dict[Request, Reply] = {}
        for group in alike.values():
            worker = self.worker(group[0])
            replies |= dict(
                zip(group, (worker.train if training else worker.evaluate)(group), strict=True)
            )
        return [replies[request] for request in requests]

    def enter(self, stack: Sequence[Sequence[int]]) -> None:
        """Forget all that a new stack, of these points and runs, does not use."""
        if stack == self._stack:
            return
        self._stack, points = stack, {point for point, _ in stack}
        self._cache.clear()
        self._seats.clear()
        self._workers = {
            k: kept for k, kept in self._workers.items() if k[0] in points and not k[1]
        }
        studies = [self.job.studies[point] for point in points]
        self.catalog.keep(studies)
        populations = list(map(self.catalog.population, studies))
        wanted = {
            (model_key(s, Schema.of(p.dataset)), 0)
            for s, p in zip(studies, populations, strict=True)
        }
        self._models = {key: kept for key, kept in self._models.items() if key[:2] in wanted}
        hashes = {population.dataset.hash for population in populations}
        self._records = {key: kept for key, kept in self._records.items() if key[0] in hashes}

    def worker(self, request: Request) -> Worker:
        key, study = (
            (request.point, request.setup.draw),
            self.job.study_file.points[request.point].study,
        )
        if key not in self._workers:
            population = self.catalog.population(study)
            dataset = population.dataset
            if digest(population) != request.setup.data:
                raise RunError(
                    f"its data ({study.data.source}) has changed since the study started"
                )
            unscaled = passes_labels(study) and dataset.unscaled_y is not None
            if (held := (dataset.hash, unscaled)) not in self._records:
                self._records[held] = Records.of(dataset, self.device, unscaled=unscaled)
            records = self._records[held]
            model = self._model(study, records.schema, request.setup)
            seats_of = partial(self._seats_of, population)
            self._workers[key] = Worker(
                study,
                self.job.code,
                model,
                records,
                seats_of,
                self._cache,
                request.setup.trainer,
                1.0 if unscaled else dataset.label_scale,
            )
        return self._workers[key]

    def _model(self, study: Study, schema: Schema, setup: Setup) -> NodeModel:
        key = model_key(study, schema), setup.draw, str(setup.moving)
        if key not in self._models:
            module = build_model(study, schema, self.job.code, setup.draw)
            if setup.fingerprint and not agree_on_node(
                fingerprint(module, schema), setup.fingerprint
            ):
                raise RunError(
                    f"{study.model.name} builds another model here than on the server. Its code "
                    "and files must be the same, and so must every bit of its frozen tensors: "
                    "if they are computed, load them from a file instead."
                )
            self._models[key] = NodeModel(module, study.model.personal, setup.moving, self.device)
        return self._models[key]

    def _seats_of(self, population: Population, request: Request) -> list[SeatRows]:
        run, design = (request.point, request.run), design_of(population.study)
        if new := [seat for seat in request.seats if (*run, seat) not in self._seats]:
            for seat, rows in zip(
                new, population.records(design.draw(request.run), new), strict=True
            ):
                trained = rows[design.split(population.study.seed, request.run, seat, len(rows))]
                self._seats[*run, seat] = SeatRows(rows, trained)
        return [self._seats[*run, seat] for seat in request.seats]
