"""Trying a Flower strategy on made-up rounds, so that what cannot work fails before training."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np

from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.models.fingerprint import Fingerprint, computed_here
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.strategies.adapter import StrategyAdapter
from fedcmi_flwr.strategies.aggregators import plain_config
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.study.callables import callable_digest
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.wire.internals import flower_logging_to
from fedcmi_flwr.wire.requests import Reply, Request, Setup

# A user's strategy may act otherwise after its first rounds, or give weights only now and then.
LEAST_ROUNDS, MOST_ROUNDS = 3, 100


def try_strategy(
    study: Study,
    pool: PoolInfo,
    layout: Layout,
    reads: frozenset[str] | None,
    code: Mapping[str, Code],
) -> Fingerprint:
    """Raise InputError if it fails or can give no weights, in the run with the fewest clients.

    `reads` holds the keys of its config that clients use, and None stands for all.

    Returns:
        For a user's strategy that repeats, a hash of what it sent and gave.
    """
    digest = _play_rounds(study, pool, layout, reads, code)
    if not is_reference(study.strategy.name):
        return {}
    repeats = digest == _play_rounds(study, pool, layout, reads, code)
    return computed_here("strategy", digest) if repeats else {}


def _play_rounds(
    study: Study,
    pool: PoolInfo,
    layout: Layout,
    reads: frozenset[str] | None,
    code: Mapping[str, Code],
) -> str:
    design, name, rng = design_of(study), study.strategy.name, np.random.default_rng(0)
    runs = range(design.facts_for(pool).block or 1)
    run = min(runs, key=lambda own: int(design.assign(pool, own).takes_part.sum()))
    seats = design.assign(pool, run)
    state = RunState(layout.read(build_model(study, pool.schema, code)).cpu().numpy())
    rounds = min(study.train.rounds, MOST_ROUNDS if is_reference(name) else 1)
    digest = ""
    with _flowers_warnings() as warnings:
        adapter = StrategyAdapter(study, seats, layout.optimized, reads, code)
        for round_ in range(1, rounds + 1):
            warnings.clear()
            clients = select_clients(study, seats, round_)
            shared, config = {"weights": state.weights}, plain_config(study, round_)
            plain = Request(0, run, round_, clients, Setup(""), shared, config=config)
            try:
                replied = [(sent, _made_up(sent, rng)) for sent in adapter.requests(plain)]
                with np.errstate(all="ignore"):
                    weights = adapter.aggregate(state, replied)
            except RunError as error:
                raise InputError(f"in a trial round of {len(clients)} clients, {error}") from error
            tasks = [(request.seats, request.config, request.weights) for request, _ in replied]
            digest = callable_digest((digest, tasks, weights))
            if adapter.has_moved and round_ >= LEAST_ROUNDS:
                break
    # A user's strategy may have reasons to turn made-up updates down, such as a validation set.
    if not adapter.has_moved and (warnings or not is_reference(name)):
        why = f' Flower says: "{warnings[-1].getMessage()}"' if warnings else ""
        raise InputError(
            f"strategy.name: {name} gave no weights in any round of a trial with {len(clients)} "
            f"clients.{why} Change strategy.options, or give a round more clients, by "
            "population.clients or train.fraction."
        )
    return digest


def _made_up(request: Request, rng: np.random.Generator) -> Reply:
    """Like honest clients, they mostly agree, and their steps and losses shrink."""
    count, scale = len(request.seats), 1 / request.round
    noise = rng.standard_normal((count, request.weights.size), np.float32)
    update = np.float32(1e-3 * scale) * (1 + noise / 4)
    return Reply({"update": update, "loss": scale * rng.uniform(0.9, 1, count)})


@contextmanager
def _flowers_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = BufferingHandler(capacity=10**4)
    handler.setLevel(logging.WARNING)
    records = handler.buffer
    with flower_logging_to(Path(os.devnull)):  # which puts the logger's own handlers back
        logging.getLogger("flwr").addHandler(handler)
        yield records
