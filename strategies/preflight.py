"""Calling an aggregator before training, so that what cannot work is refused in time."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.models.fingerprint import Fingerprint, computed_here
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.designs import Assignment, design_of
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.flower import FlowerAggregator
from fedcmi_flwr.strategies.flower_checks import layers
from fedcmi_flwr.strategies.interface import State, Task, Update
from fedcmi_flwr.strategies.registry import make_aggregator
from fedcmi_flwr.strategies.stack import to_request
from fedcmi_flwr.study.callables import callable_digest
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.internals import flower_logging_to
from fedcmi_flwr.wire.requests import Request, Setup, Vector

ROUNDS = 3  # for a user's strategy, whose settings may not show in the first, as a momentum


def first_request(
    study: Study, assignment: Assignment, layout: Layout, weights: Vector, code: Mapping[str, Code]
) -> Request:
    """Return the first request of a run, or FedAvg's if its aggregator sends none."""
    clients = select_clients(study, assignment, 1)
    with _before_training():
        aggregator = make_aggregator(study, assignment, layout.optimized, None, code)
        tasks = aggregator.configure(State(weights), clients)
    return to_request(tasks[0] if tasks else Task(clients, weights), study, 1, Setup(""))


def try_strategy(
    study: Study,
    pool: PoolInfo,
    layout: Layout,
    reads: frozenset[str] | None,
    code: Mapping[str, Code],
) -> Fingerprint:
    """Give a Flower strategy made-up updates, in the run with the fewest clients.

    Returns:
        For a user's strategy that repeats, a hash of what it did, by which a ledger knows it.
    """
    design, is_users = design_of(study), is_reference(study.strategy.name)
    block = (design.assign(pool, run) for run in range(design.facts_for(pool).block or 1))
    smallest = min(block, key=lambda assignment: int(assignment.takes_part.sum()))
    weights = layout.read(build_model(study, pool.schema, code)).cpu().numpy()

    def play(rounds: int) -> str:
        with _before_training():
            aggregator = make_aggregator(study, smallest, layout.optimized, reads, code)
            if not isinstance(aggregator, FlowerAggregator):
                return ""
            return _play(aggregator, study, State(weights), min(rounds, study.train.rounds))

    if not is_users:
        play(1)
        return {}
    digest = play(ROUNDS)
    return computed_here("strategy", digest) if digest == play(ROUNDS) else {}


def _play(aggregator: FlowerAggregator, study: Study, state: State, rounds: int) -> str:
    """Return a hash of what the strategy sends and gives in some rounds."""
    rng, sizes, digest = np.random.default_rng(0), aggregator.assignment.trained, ""
    for round_ in range(1, rounds + 1):
        state = replace(state, round=round_)
        clients = select_clients(study, aggregator.assignment, round_)
        tasks, updates = aggregator.configure(state, clients), []
        for client in sorted(client for task in tasks for client in task.clients):
            # Like honest clients, they mostly agree.
            delta = 1e-3 * (1 + rng.standard_normal(len(state.weights), np.float32) / 4)
            updates.append(Update([client], delta, int(sizes[client]), rng.uniform(0.9, 1)))
        state = aggregator.aggregate(state, updates)
        sent = [(task.clients, task.config, task.weights) for task in tasks]
        digest = callable_digest((digest, sent, state.weights))
    # A user's class may have reasons to turn these updates down, such as a validation set.
    modules = [layer.aggregate_train.__module__ for layer in layers(aggregator.strategy)]
    if not aggregator.has_moved and all(module.startswith("flwr.") for module in modules):
        raise InputError(
            f"strategy.name: {study.strategy.name} gave no weights for a round of {len(clients)} "
            "clients. Change strategy.options, or give a round more clients, by "
            "population.clients or train.fraction."
        )
    return digest


@contextmanager
def _before_training() -> Iterator[None]:
    """Silence Flower's log, and count a failure as bad input."""
    try:
        with flower_logging_to(Path(os.devnull)), np.errstate(all="ignore"):
            yield
    except RunError as error:
        raise InputError(str(error)) from error
