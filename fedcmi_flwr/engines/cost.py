"""What our federation of a torch model costs, from two real rounds of a few runs of each point."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from flwr.app import Message

from fedcmi_flwr.clients.devices import gpus_for
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.local import LocalGrid, count_processes
from fedcmi_flwr.engines.simulation import Actors
from fedcmi_flwr.planning.plan import ModelPlan
from fedcmi_flwr.running.recipe import Cost, RunId
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.rounds import Rounds
from fedcmi_flwr.strategies.stack import stack_bytes, stacks, start_stack
from fedcmi_flwr.wire.internals import flower_logging_to
from fedcmi_flwr.wire.messages import payload

SAMPLE_RUNS, SAMPLE_WORK = 16, 10**9  # the second in records x weights, a round
# What Flower's simulation adds, as measured on two cores: for an exchange, and for each byte.
EXCHANGE_SECONDS, SECONDS_PER_BYTE = 0.01, 4e-9
RAY_BYTES = 2**29
# Starting and reporting are mostly imports, so they go by what this process needed to get here.
START_FACTOR = {"flower": 3, "local": 2}


class Sample(NamedTuple):
    """What one run of a point takes."""

    seconds: float
    traffic: float  # bytes in a round, both ways
    disk: float  # bytes


class _MeteredGrid(LocalGrid):
    seconds, traffic = 0.0, 0.0  # of the latest exchange

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent, start = list(messages), time.perf_counter()
        replies = list(super().send_and_receive(sent))
        self.seconds = time.perf_counter() - start
        self.traffic = sum(len(payload(message.content)) for message in sent + replies)
        return replies


def estimate_cost(
    plan: ModelPlan, catalog: Catalog, runs: list[RunId], further: list[RunId]
) -> Cost:
    """Time a sample of each point here, and scale that to the runs and the engine."""
    plan, options = plan.with_trainers_of(plan.manifest), plan.job.options
    process = psutil.Process()
    start: float = START_FACTOR[options.engine if runs else "local"] * sum(process.cpu_times()[:2])
    if options.engine == "flower":
        here = options.model_copy(update={"ray_address": None})
        actors = Actors.of(here, gpus_for(options).count)
    else:
        count = count_processes(plan)
        actors = Actors(count, max(1, torch.get_num_threads() // count), 0, 0)
    torch.set_num_threads(actors.cpus_each)

    resident, node = process.memory_info().rss, Node(plan.job, catalog, actors.count)
    with flower_logging_to(Path(os.devnull)):
        samples = [_sample(plan, node, point, actors) for point in range(len(plan.points))]
    groups = list(stacks(plan.points, runs + further, options.memory * 2**30))
    memory: float = max((stack_bytes(plan.points, group) for group in groups), default=0)
    memory += resident + actors.count * (process.memory_info().rss - resident)
    if options.engine == "flower":  # unlike forks, the server and the actors share nothing
        memory += RAY_BYTES + (1 + actors.count) * resident
        start += EXCHANGE_SECONDS * len(groups) * max(s.train.rounds for s in plan.job.studies)
    trainers = dict.fromkeys(
        preflight.choice.trainer + "".join(f" (not {why})" for why in preflight.choice.declined)
        for preflight in plan.preflights
    )
    return Cost(
        seconds=start + sum(samples[point].seconds for point, _ in runs),
        further_seconds=sum(samples[point].seconds for point, _ in further),
        memory=memory,
        disk=sum(count * s.disk for count, s in zip(plan.most_runs, samples, strict=True)),
        where=f"{options.engine} engine, {node.device.type}",
        details={
            "Trainer": "; ".join(trainers),
            "Traffic": f"up to {max(s.traffic for s in samples):,.0f} bytes a round for each run",
        },
    )


def _sample(plan: ModelPlan, node: Node, index: int, actors: Actors) -> Sample:
    """Time a point's second round, since the first also pays for new memory and kernels."""
    point, preflight, study = plan.points[index], plan.preflights[index], plan.points[index].study
    (first,) = start_stack(plan.points, [(index, 0)], plan.job.code)
    clients = select_clients(study, first.assignment, 1)
    weights = point.layout.size("shared", "personal", "frozen")
    work = weights * int(first.assignment.trained[clients].sum())
    count = max(1, min(SAMPLE_RUNS, point.runs, SAMPLE_WORK // work, 2**28 // point.run_bytes))
    others = start_stack(plan.points, [(index, run) for run in range(1, count)], plan.job.code)
    share = 1.0  # a large run is timed on some of its clients
    if study.strategy.name == "fedavg" and not study.train.centralized and work > SAMPLE_WORK:
        share = math.ceil(len(clients) * SAMPLE_WORK / work) / len(clients)
    brief = {"rounds": 2, "fraction": share * study.train.fraction}
    for run in first, *others:
        run.plan = replace(point, study=study.changed(train=brief, evaluate={"count": 1}))
    grid = _MeteredGrid(node)
    connection = replace(grid.connection, device=None, ask=None)  # so that messages are metered
    rounds = Rounds([first, *others], connection, LossHook(lambda point, run: None))

    def measure(step: Callable[[int], None], share: float) -> tuple[float, float]:
        start = time.perf_counter()
        step(2)
        server = time.perf_counter() - start - grid.seconds
        nodes = grid.seconds / share / (actors.gpus or actors.count)  # actors may share a GPU
        is_by_client = preflight.reduce == "each" or preflight.seat_bytes
        traffic = grid.traffic / share if is_by_client else grid.traffic
        moving = SECONDS_PER_BYTE * traffic if plan.job.options.engine == "flower" else 0
        return (server + nodes + moving) / count, traffic / count

    rounds.play(1)
    (training, traffic), (scoring, _) = measure(rounds.train, share), measure(rounds.evaluate, 1)
    evaluations, records = len(study.evaluated_rounds), int(first.assignment.sizes.sum())
    # A compressed file: its headers, then for each record its table row and its losses.
    disk = 3000 + records * (3 + 2 * evaluations * len(point.ranges))
    return Sample(study.train.rounds * training + evaluations * scoring, traffic, disk)
