"""A process that hosts clients: many in a simulation, one on a real node."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.clients.devices import claim_gpu, exact_convolutions, gpus_for, within_cores
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.scoring import SeatRows
from fedcmi_flwr.clients.trainers.group import Cache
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
    """Answers requests, and keeps the models and records that the present stack uses.

    Args:
        processes: How many share this machine's memory budget.
    """

    def __init__(self, job: Job, catalog: Catalog, processes: int = 1) -> None:
        self.job, self.catalog, self.gpus = job, catalog, gpus_for(job.options)
        self.device = self.gpus.device
        budget = int(job.options.memory * 2**30 / 2 / processes)  # the server has the other half
        if self.gpus.count:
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
        """Train or evaluate, and return a reply to each request."""
        alike = defaultdict(list)
        for request in requests:
            alike[request.point, request.setup.draw].append(request)
        replies: dict[Request, Reply] = {}
        for group in alike.values():
            worker = self.worker(group[0])
            answers = worker.train(group) if training else worker.evaluate(group)
            replies.update(zip(group, answers, strict=True))
        return [replies[request] for request in requests]

    def enter(self, stack: Sequence[Sequence[int]]) -> None:
        """Forget all that a new stack, of these points and runs, does not use."""
        if stack == self._stack:
            return
        self._stack, points = stack, {point for point, _ in stack}
        self._cache.clear()
        self._seats.clear()
        studies = [self.job.studies[point] for point in points]
        self.catalog.keep(studies)
        datasets = [self.catalog.population(study).dataset for study in studies]
        hashes = {dataset.hash for dataset in datasets}
        # Only the first draw's model serves every stack.
        workers = {(point, 0) for point in points}
        models = {(key, 0) for key in map(model_key, studies, map(Schema.of, datasets))}
        self._workers = {key: kept for key, kept in self._workers.items() if key in workers}
        self._models = {key: kept for key, kept in self._models.items() if key[:2] in models}
        self._records = {key: kept for key, kept in self._records.items() if key[0] in hashes}

    def worker(self, request: Request) -> Worker:
        """Return the worker for a request's point and model."""
        key = request.point, request.setup.draw
        if key not in self._workers:
            self._workers[key] = self._new_worker(self.job.studies[request.point], request.setup)
        return self._workers[key]

    def secured(self, context: Context) -> Context:
        """Return the context with any key for its privacy noise. A simulation has none."""
        return context

    def _new_worker(self, study: Study, setup: Setup) -> Worker:
        population = self.catalog.population(study)
        dataset = population.dataset
        if digest(population) != setup.data:
            raise RunError(f"data.source: {study.data.source} has changed since the study started")
        unscaled = passes_labels(study) and dataset.unscaled_y is not None
        if (key := (dataset.hash, unscaled)) not in self._records:
            self._records[key] = Records.of(dataset, unscaled=unscaled).to(self.device)
        records = self._records[key]
        # Only the model comes from the study's seed. On a real node, all else is from a secret.
        model = self._model(study, records.schema, setup)
        seeded = study.model_copy(update={"seed": population.study.seed})
        context = self.secured(Context(seeded, self.job.code, model, records, population.name_of))
        is_scaled = dataset.unscaled_y is not None and not unscaled
        scaling = dataset.scaling[dataset.label] if is_scaled else (0.0, 1.0)
        seats_of = partial(self._seats_of, population)
        return Worker(context, setup, seats_of, self._cache, scaling, population.groups)

    def _model(self, study: Study, schema: Schema, setup: Setup) -> NodeModel:
        key = model_key(study, schema), setup.draw, str(setup.moving)
        if key not in self._models:
            module = build_model(study, schema, self.job.code, setup.draw)
            planned = setup.fingerprint
            if planned and not agree_on_node(fingerprint(module, schema), planned):
                raise RunError(
                    f"model.name: {study.model.name} builds another model here than on the "
                    "server. Its code and files must be the same, and so must every bit of its "
                    "frozen tensors: if they are computed, load them from a file instead."
                )
            self._models[key] = NodeModel(module, study.model.personal, setup.moving, self.device)
        return self._models[key]

    def _seats_of(self, population: Population, request: Request) -> list[SeatRows]:
        point, run, design = request.point, request.run, design_of(population.study)
        if new := [seat for seat in request.seats if (point, run, seat) not in self._seats]:
            for seat, rows in zip(new, population.records(design.draw(run), new), strict=True):
                chosen = population.selected(run, seat, len(rows))
                self._seats[point, run, seat] = SeatRows(rows, chosen, rows[chosen])
        return [self._seats[point, run, seat] for seat in request.seats]
