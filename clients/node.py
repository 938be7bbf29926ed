"""A process that hosts clients: many in a simulation, one on a real node."""

from collections import defaultdict

import torch

from fedcmi_flwr.clients.records import Records
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.worker import Worker
from fedcmi_flwr.data.dataset import Dataset, Schema
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.job import Job, Options
from fedcmi_flwr.wire.requests import Reply, Request

# Of a GPU's share, what is left after the data, the allocator's slack and cuDNN's work space.
GPU_HEADROOM = 0.5


class Node:
    def __init__(self, job: Job, catalog: Catalog, processes: int = 1) -> None:
        self.job, self.catalog = job, catalog
        self.device = choose_device(job.options)
        budget = int(job.options.memory * 2**30 / 2 / processes)  # the server has the other half
        if self.device.type == "cuda":
            budget = _claim_gpu(job.options.gpus_per_client or 1.0)
        self._memo = Cache(budget // 2)  # and as much again for the group in training
        self._records: dict[Dataset, Records] = {}
        self._workers: dict[int, Worker] = {}
        self._stack = ""

    def worker(self, point: int) -> Worker:
        if point not in self._workers:
            study = self.job.studies[point]
            population = self.catalog.population(study)
            dataset = population.dataset
            if dataset not in self._records:
                self._records[dataset] = Records(dataset, self.device)
            model = build_model(study, Schema.of(dataset), self.job.code)
            records = self._records[dataset]
            self._workers[point] = Worker(study, population, model, records, self._memo)
        return self._workers[point]

    def train(self, orders: list[Request], stack: str = "") -> list[Reply]:
        if stack != self._stack:  # what was remembered of earlier runs is of no more use
            self._stack = stack
            self._memo.clear()
            for worker in self._workers.values():
                worker.forget_runs()
        by_point = defaultdict(list)
        for order in orders:
            by_point[order.point].append(order)
        answers = {point: iter(self.worker(point).train(own)) for point, own in by_point.items()}
        return [next(answers[order.point]) for order in orders]

    def evaluate(self, orders: list[Request]) -> list[Reply]:
        return [self.worker(order.point).evaluate(order) for order in orders]


def choose_device(options: Options) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if options.device == "cuda":
        raise InputError("--device cuda: torch finds no GPU here. Use --device cpu.")
    return torch.device("cpu")


def _claim_gpu(fraction: float) -> int:
    """Hold this process to its fraction, which Ray only counts, and give its budget in bytes."""
    torch.cuda.set_per_process_memory_fraction(fraction)
    # Otherwise convolutions round to 10 bits and differ from one run to the next.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    return int(torch.cuda.get_device_properties(0).total_memory * fraction * GPU_HEADROOM)
