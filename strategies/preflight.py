"""Calling an aggregator before training, so that what cannot work is refused in time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcmi_flwr.data.pool_info import PoolInfo
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.models.fingerprint import Fingerprint, computed_here
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.designs import Assignment, design_of
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.flower import FlowerAggregator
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
    design = design_of(study)
    block = (design.assign(pool, run) for run in range(design.facts_for(pool).block or 1))
    smallest = min(block, key=lambda assignment: int(assignment.takes_part.sum()))
    start = State(layout.read(build_model(study, pool.schema, code)).cpu().numpy())

    def play(rounds: int) -> str:
        aggregator = make_aggregator(study, smallest, layout.optimized, reads, code)
        state, rng, digest = start, np.random.default_rng(0), ""
        for round_ in range(1, min(rounds, study.train.rounds) + 1):
            state = replace(state, round=round_)
            tasks = aggregator.configure(state, select_clients(study, smallest, round_))
            state = aggregator.aggregate(state, _made_up(tasks, smallest, rng))
            digest = callable_digest((digest, [vars(task) for task in tasks], state.weights))
        if isinstance(aggregator, FlowerAggregator) and aggregator.is_stuck:
            raise InputError(
                f"strategy.name: {study.strategy.name} gives no weights. Change strategy.options, "
                "or give a round more clients, by population.clients or train.fraction."
            )
        return digest

    with _before_training():
        if not is_reference(study.strategy.name):
            play(1)
            return {}
        digest = play(ROUNDS)
        return computed_here("strategy", digest) if digest == play(ROUNDS) else {}


def _made_up(
    tasks: Sequence[Task], assignment: Assignment, rng: np.random.Generator
) -> list[Update]:
    """Return updates that mostly agree, as honest clients' do."""
    updates = []
    for client in sorted(client for task in tasks for client in task.clients):
        delta = 1e-3 * (1 + rng.standard_normal(len(tasks[0].weights), np.float32) / 4)
        updates.append(
            Update([client], delta, int(assignment.trained[client]), rng.uniform(0.9, 1))
        )
    return updates


@contextmanager
def _before_training() -> Iterator[None]:
    """Silence Flower's log, and count a failure as bad input."""
    try:
        with flower_logging_to(Path(os.devnull)), np.errstate(all="ignore"):
            yield
    except RunError as error:
        raise InputError(str(error)) from error
