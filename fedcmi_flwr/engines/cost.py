"""`--dry-run`: what a study will cost, from two real rounds of a few of each point's runs."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil
import torch
from flwr.app import Message, MessageType

from fedcmi_flwr.clients.devices import gpus_for
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.local import LocalGrid, count_processes
from fedcmi_flwr.engines.simulation import Actors
from fedcmi_flwr.ledger import Run
from fedcmi_flwr.planning.plan import ModelPlan
from fedcmi_flwr.running.recipe import Cost, RunId
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection, Rounds
from fedcmi_flwr.strategies.stack import stack_bytes, stacks, start_stack
from fedcmi_flwr.wire.internals import flower_logging_to
from fedcmi_flwr.wire.messages import payload

SAMPLE_RUNS, SAMPLE_WORK = 16, 10**9  # the second in records x weights, a round
# What Flower's simulation adds, as measured on two cores.
EXCHANGE_SECONDS = 0.01
SECONDS_PER_BYTE = 4e-9  # through Ray, each way
FLOWER_BYTES = 2**29  # Ray's processes
# Starting and reporting are mostly imports, so they go by what this process needed to get here.
START_FACTOR = {"flower": 3, "local": 2}


@dataclass(frozen=True)
class Exchange:
    """For one run."""

    nodes: float = 0.0  # seconds of one node
    server: float = 0.0
    traffic: float = 0.0  # bytes, both ways


class _TimedGrid(LocalGrid):
    """Remembers the last exchange of each kind."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.last: dict[str, Exchange] = defaultdict(Exchange)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent, start = list(messages), time.perf_counter()
        replies = list(super().send_and_receive(sent))
        traffic = sum(len(payload(own.content)) for own in sent + replies)
        self.last[sent[0].metadata.message_type] = Exchange(time.perf_counter() - start, 0, traffic)
        return replies


def estimate_cost(
    plan: ModelPlan, catalog: Catalog, runs: list[RunId], further: list[RunId]
) -> Cost:
    """Time a sample of each point here, and scale that to the runs and the engine."""
    plan, options, process = (
        plan.with_trainers_of(plan.manifest),
        plan.job.options,
        psutil.Process(),
    )
    start = START_FACTOR[options.engine if runs else "local"] * sum(process.cpu_times()[:2])
    resident, on_flower = process.memory_info().rss, options.engine == "flower"
    if on_flower:
        here = options.model_copy(update={"ray_address": None})
        actors = Actors.of(here, gpus_for(options).count)
    else:
        count = count_processes(plan)
        actors = Actors(count, max(1, torch.get_num_threads() // count), 0, 0)
    torch.set_num_threads(actors.cpus_each)
    node = Node(plan.job, catalog, actors.count)
    with flower_logging_to(Path(os.devnull)):
        samples = [_sample(plan, node, point) for point in range(len(plan.points))]

    def seconds(runs: list[RunId]) -> float:
        total = 0.0
        for point, _ in runs:
            study, (train, evaluate, _) = plan.points[point].study, samples[point]
            for part, times in (train, study.train.rounds), (evaluate, len(study.evaluated_rounds)):
                moving = SECONDS_PER_BYTE * part.traffic if on_flower else 0
                # Actors that share a GPU share its speed too.
                total += times * (part.nodes / (actors.gpus or actors.count) + part.server + moving)
        return total

    groups = list(stacks(plan.points, runs + further, options.memory * 2**30))
    memory, working = (
        max(map(partial(stack_bytes, plan.points), groups), default=0),
        process.memory_info().rss,
    )
    if on_flower:
        memory += 2 * resident + FLOWER_BYTES + actors.count * working
        start += EXCHANGE_SECONDS * sum(plan.points[g[0][0]].study.train.rounds for g in groups)
    else:  # forks share what was there before them
        memory += resident + actors.count * (working - resident)
    trainers = dict.fromkeys(
        trial.choice.trainer + "".join(f" (not {why})" for why in trial.choice.declined)
        for trial in plan.trials
    )
    traffic = max(train.traffic for train, _, _ in samples)
    return Cost(
        start + seconds(runs),
        seconds(further),
        memory,
        disk=sum(count * size for count, (*_, size) in zip(plan.most_runs, samples, strict=True)),
        where=f"{options.engine} engine, {node.device.type}",
        details={
            "Trainer": "; ".join(trainers),
            "Traffic": f"up to {traffic:,.0f} bytes a round for each run",
        },
    )


def _sample(plan: ModelPlan, node: Node, point: int) -> tuple[Exchange, Exchange, float]:
    """One run's training round and evaluation, and the bytes of its file."""
    own, study = plan.points[point], plan.points[point].study
    # The first round also pays for new memory and kernels, so the second is what counts.
    brief = study.changed(train={"rounds": 2}, evaluate={"count": 1})
    (first,) = start_stack(plan.points, [(point, 0)], plan.job.code)
    tasks = select_clients(study, first.assignment, 1)
    work = int(first.assignment.trained[tasks].sum()) * own.layout.size(
        "shared", "personal", "frozen"
    )
    count = max(1, min(SAMPLE_RUNS, own.runs, SAMPLE_WORK // work, 2**28 // own.run_bytes))
    stack = [
        first,
        *start_stack(plan.points, [(point, run) for run in range(1, count)], plan.job.code),
    ]
    share = 1.0  # a large run is timed on some of its clients
    if study.strategy.name == "fedavg" and not study.train.centralized and work > SAMPLE_WORK:
        share = math.ceil(len(tasks) * SAMPLE_WORK / work) / len(tasks)
    for run in stack:
        run.plan = replace(
            own, study=brief.changed(train={"fraction": share * study.train.fraction})
        )

    grid, ended = _TimedGrid(node), list[Run]()
    placement = SimulatedNodes(list(grid.get_node_ids()))

    hook = LossHook(lambda _, run: ended.append(run))
    rounds = Rounds(stack, Connection(grid, placement), hook)
    rounds.play(1)
    start = time.perf_counter()
    rounds.play(2)
    train, evaluate = grid.last[MessageType.TRAIN], grid.last[MessageType.EVALUATE]
    server = max(time.perf_counter() - start - train.nodes - evaluate.nodes, 0) / count
    stored = max((sum(rows.nbytes for rows in run.losses.values()) for run in ended), default=0)
    by_client = (
        1 / share if plan.trials[point].reduce == "each" or plan.trials[point].seat_bytes else 1
    )
    return (
        Exchange(train.nodes / count / share, server, train.traffic / count * by_client),
        Exchange(evaluate.nodes / count, 0, evaluate.traffic / count),
        # A compressed file: its headers, then for each record its table row and its losses.
        3000 + 3 * first.assignment.sizes.sum() + 0.8 * len(study.evaluated_rounds) * stored,
    )
