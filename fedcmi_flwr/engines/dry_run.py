"""`--dry-run`: what a study will cost, from two real rounds of a few of each point's runs."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import psutil
import torch
from flwr.app import Message, MessageType

from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.choice import engine_of
from fedcmi_flwr.engines.flower_run import Resources
from fedcmi_flwr.engines.local import LocalEngine, LocalGrid
from fedcmi_flwr.engines.plan import Plan, plan_simulation
from fedcmi_flwr.engines.resuming import preview, with_ledger
from fedcmi_flwr.engines.shares import local_processes
from fedcmi_flwr.engines.simulation import Simulation
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.ledger import Run
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection, Rounds
from fedcmi_flwr.strategies.stack import stacks, start_stack
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import flower_logging_to
from fedcmi_flwr.wire.messages import payload

SAMPLE_RUNS, SAMPLE_WORK = 16, 10**9  # the second in records x weights, a round
# What Flower's simulation adds, as measured on two cores.
EXCHANGE_SECONDS = 0.01
SECONDS_PER_BYTE = 4e-9  # through Ray, each way
FLOWER_BYTES = 1.2 * 2**30  # the SuperLink, the SuperExec and Ray
# Starting and reporting are mostly imports, so they go by what this process needed to get here.
START_FACTOR = {"flower": 4, "local": 2}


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


def dry_run(job: Job, listener: Listener) -> str:
    options, engine, catalog = job.options, engine_of(job.options), Catalog()
    if not isinstance(engine, LocalEngine):
        raise InputError("--dry-run times the work on this machine, which has no node's data")
    engine.check(job)
    plan, waiting, further = preview(with_ledger(plan_simulation(job, catalog, listener)))
    process = psutil.Process()
    seconds: float = START_FACTOR[options.engine if waiting else "local"] * sum(
        process.cpu_times()[:2]
    )
    resident, on_flower = process.memory_info().rss, isinstance(engine, Simulation)
    forks, threads = local_processes(plan), min(torch.get_num_threads(), usable_cores())
    shares = (
        Simulation().resources(options)
        if on_flower
        else Resources(forks, max(1, threads // forks), 0, 0)
    )
    torch.set_num_threads(shares.cpus_each)

    listener(Event("status", "Timing a sample"))
    node = Node(job, catalog, shares.nodes)
    with flower_logging_to(Path(os.devnull)):
        samples = [_sample(plan, node, point) for point in range(len(plan.points))]

    def exchange(parts: list[Exchange]) -> float:
        # Actors that share a GPU share its speed too.
        busy = sum(own.nodes / (shares.gpus or shares.nodes) + own.server for own in parts)
        if not on_flower or not parts:
            return busy
        moving = SECONDS_PER_BYTE * sum(own.traffic for own in parts)
        return EXCHANGE_SECONDS + busy + moving

    def stack_seconds(group: list[int]) -> float:
        studies, total = job.studies, 0.0
        lasts = sorted({0, *(studies[p].train.rounds for p in group)})
        for before, last in pairwise(lasts):  # between two points' ends, rounds are alike
            training = [samples[p][0] for p in group if last <= studies[p].train.rounds]
            total += (last - before) * exchange(training)
        due = {p: set(studies[p].evaluated_rounds) for p in set(group)}
        for round_ in set().union(*due.values()):
            total += exchange([samples[p][1] for p in group if round_ in due[p]])
        return total

    groups, later = (
        [[point for point, _ in own] for own in stacks(plan.points, runs, options.memory * 2**30)]
        for runs in (waiting, further)
    )
    seconds += sum(map(stack_seconds, groups))
    longest = timedelta(seconds=round(seconds + sum(map(stack_seconds, later))))

    stack = max((sum(plan.points[p].run_bytes for p in own) for own in groups + later), default=0)
    working = process.memory_info().rss
    memory = stack + (
        2 * resident + FLOWER_BYTES + shares.nodes * working
        if on_flower
        else working + (forks - 1) * (working - resident)  # they share what was there before
    )
    traffic = max(sample[0].traffic for sample in samples)
    runs = [point.runs for point in plan.points]
    disk = sum(count * sample[2] for count, sample in zip(runs, samples, strict=True))
    most = "up to " * any(study.design.margin for study in job.studies)
    margin = f"\nMargin:  its looks may add up to {len(further):,} runs, for {longest} in all"
    trainers = dict.fromkeys(
        own.choice.trainer + "".join(f" (not {why})" for why in own.choice.declined)
        for own in plan.trials
    )
    return (
        f"Runs:    {most}{sum(runs):,} in {len(runs)} point(s); {len(waiting):,} to train, "
        f"in {len(groups)} stack(s)\n"
        f"Trainer: {'; '.join(trainers)}\n"
        f"Traffic: up to {traffic:,.0f} bytes a round for each run\n"
        f"Memory:  about {memory / 2**30:.1f} GiB\n"
        f"Disk:    about {disk / 2**20:,.1f} MiB, and a checkpoint while it runs\n"
        f"Time:    about {timedelta(seconds=round(seconds))} on this machine "
        f"({options.engine} engine, {node.device.type})"
    ) + margin * bool(further)


def _sample(plan: Plan, node: Node, point: int) -> tuple[Exchange, Exchange, float]:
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
