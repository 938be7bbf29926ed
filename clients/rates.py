"""The learning rate of a study that gives none. It is chosen once, and knows of no V or U."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.clients.methods.descent import optimizer_of
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.preflight import PreflightFederation, preflight_device, sample_size
from fedcmi_flwr.data.dataset import Dataset, Schema
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.models.records import Records, passes_labels
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study, is_reference

MARGIN, TRIES, STEPS = 2, 12, 12  # a rate is stable if so many steps at twice the rate are
LARGEST_SAMPLE = 2000  # records of a client


def default_rate(study: Study, population: Population, job: Job) -> float:
    """Return a rate at which a point's training does not diverge."""
    is_sgd = study.optimizer.name.lower() == "sgd"
    if (
        study.model.name == "linear"
        and is_sgd
        and not (passes_labels(study) or study.data.transform)
    ):
        return _rounded_down(1 / _smoothness(study, population.dataset, population.client_rows))
    rate = study.train.lr
    if not (is_sgd or is_reference(study.optimizer.name)):
        factory = optimizer_of(study, job.code)
        assert factory
        rate = inspect.signature(factory.build).parameters["lr"].default
    with suppress(Exception, SystemExit):  # the preflight check will say what is wrong
        return _first_stable(rate, study, population, job)
    return rate


def _smoothness(study: Study, dataset: Dataset, clients: Sequence[Rows]) -> float:
    """Return L: a linear model's largest curvature on any client, or about that on any batch."""
    batch = math.inf if study.train.batch_size == "full" else study.train.batch_size
    if study.design.is_supersample or not study.population.is_pool:
        batch = min(batch, study.population.samples)
    largest = 0.0
    if not study.population.is_pool:  # in parts, to save memory
        clients = np.array_split(clients[0], len(clients[0]) // LARGEST_SAMPLE + 1)
    for rows in clients:
        x = np.column_stack([_inputs(dataset, rows), np.ones(len(rows))])
        curvature = most = (x**2).sum(axis=1).max()  # which holds for any of its records
        if study.population.is_pool:
            eigenvalue = np.linalg.eigvalsh(x.T @ x if len(x) > x.shape[1] else x @ x.T)[-1]
            curvature = min(most, eigenvalue / len(x) + (most / batch if batch < len(x) else 0))
        largest = max(largest, float(curvature))
    penalties: list[Any] = [
        study.optimizer.options.get("weight_decay", 0),
        study.strategy.options.get("proximal_mu", 0),
    ]
    penalty = sum(value for value in penalties if isinstance(value, int | float))
    return largest * (2 if dataset.task == "regression" else 1 / 2) + penalty


def _first_stable(rate: float, study: Study, population: Population, job: Job) -> float:
    """Halve a rate until training on the client with the largest inputs does not blow up."""
    dataset, size = population.dataset, sample_size(study)
    clients = zip(population.pool_info.names or ["0"], population.client_rows, strict=True)
    name, rows = max(clients, key=lambda client: _mean_square(dataset, client[1]))
    if study.design.is_supersample:
        size = min(size, study.population.samples)
    rows = np.random.default_rng(0).permutation(rows)[:size]
    device = preflight_device(job)
    records = (
        Records.of(dataset, unscaled=passes_labels(study)).subset(np.r_[rows, rows]).to(device)
    )
    module = build_model(study, Schema.of(dataset), job.code, budget=job.options.memory * 2**30)
    model = NodeModel(module, study.model.personal, (), device)

    def is_stable(candidate: float) -> bool:
        train = {"lr": MARGIN * candidate, "epochs": min(study.train.epochs, STEPS)}
        context = Context(
            study.changed(train=train), job.code, model, records, lambda run, seat: name
        )
        return PreflightFederation(context, len(rows), {"lr": MARGIN * candidate}).is_stable(STEPS)

    candidates = (rate / 2**halvings for halvings in range(TRIES))
    return next(filter(is_stable, candidates), rate)


def _inputs(dataset: Dataset, rows: Rows) -> NDArray[np.float64]:
    return dataset.x[rows].reshape(len(rows), -1) / (255.0 if dataset.pixels else np.float64(1))


def _mean_square(dataset: Dataset, rows: Rows) -> float:
    return float((_inputs(dataset, rows[:LARGEST_SAMPLE]) ** 2).mean())


def _rounded_down(rate: float) -> float:
    """Keep two digits, so that another processor finds the same rate."""
    power = math.floor(math.log10(rate)) - 1
    return float(f"{math.floor(rate / 10**power)}e{power}")
