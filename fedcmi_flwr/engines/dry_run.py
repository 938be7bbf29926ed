"""`--dry-run`: what a study will cost, from a short sample of its real work."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch

from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.driver import stacks, start_stack, unfinished
from fedcmi_flwr.engines.local import flower_logging_to
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.preflight import check
from fedcmi_flwr.engines.resuming import merged
from fedcmi_flwr.engines.simulation import resources
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.messages import from_array
from fedcmi_flwr.wire.requests import Request

SAMPLE_SECONDS, SAMPLE_RUNS = 0.3, 16
# What Flower's simulation adds, as measured on two cores.
TICK_SECONDS = 0.1  # it hands out messages this often
SECONDS_PER_BYTE = 4e-9  # through Ray, each way
FLOWER_BYTES = 1.2 * 2**30  # the SuperLink, the SuperExec and Ray
# Starting and reporting are mostly imports, so they go by what this process needed to get here.
START_FACTOR = {"flower": 9, "local": 2}
SERVER_SECONDS_PER_RUN = 4e-4  # in each round, on both engines


@dataclass(frozen=True)
class Cost:
    points: int
    runs: int
    waiting: int
    stacks: int
    where: str
    memory: float  # bytes
    disk: float
    seconds: float

    def describe(self) -> str:
        return (
            f"Runs:   {self.runs:,} in {self.points} point(s); {self.waiting:,} to train, "
            f"in {self.stacks} stack(s)\n"
            f"Memory: about {self.memory / 2**30:.1f} GiB\n"
            f"Disk:   about {self.disk / 2**20:,.1f} MiB, and a checkpoint while it runs\n"
            f"Time:   about {timedelta(seconds=round(self.seconds))} {self.where}"
        )


@dataclass(frozen=True)
class _Sample:
    """One run of a point."""

    train: float  # seconds of one worker, in a round
    evaluate: float
    traffic: int  # bytes, in a round
    disk: int


def estimate(job: Job, listener: Listener) -> Cost:
    options = job.options
    if options.superlink:
        raise InputError("--dry-run times the work on this machine, which has no node's data")
    catalog = Catalog()
    plan = check(job, catalog, listener)
    if ledger := Ledger.find(plan.job.out):
        merged(ledger, plan.manifest)
    waiting = unfinished(plan, ledger)
    on_flower = options.engine == "flower"
    process = psutil.Process()
    start = START_FACTOR[options.engine if waiting else "local"] * sum(process.cpu_times()[:2])
    resident = process.memory_info().rss

    shares = resources(options.model_copy(update={"ray_address": None}))
    workers = shares.nodes if on_flower else 1
    if on_flower:
        torch.set_num_threads(shares.cpus_each)
    listener(Event("status", "Timing a sample"))
    host = Node(job, catalog, workers)
    with flower_logging_to(Path(os.devnull)):
        samples = [_sample(plan, host, point) for point in range(len(job.studies))]
    # Actors that share a GPU share its speed too.
    parallel = shares.gpus if on_flower and shares.gpus else workers

    def exchange(seconds: float, traffic: float) -> float:
        if not on_flower or not seconds:
            return seconds
        return TICK_SECONDS * math.ceil((seconds + traffic * SECONDS_PER_BYTE) / TICK_SECONDS)

    groups = [Counter(point for point, _ in stack) for stack in stacks(plan, waiting)]
    seconds: float = start
    for group in groups:
        for round_ in range(1, max(job.studies[point].train.rounds for point in group) + 1):
            active = [p for p in group.elements() if round_ <= job.studies[p].train.rounds]
            due = {p for p in group if round_ in job.studies[p].evaluated_rounds}
            train = sum(samples[p].train / parallel + SERVER_SECONDS_PER_RUN for p in active)
            evaluate = sum(samples[p].evaluate * group[p] for p in due) / parallel
            traffic = sum(samples[p].traffic for p in active)
            seconds += exchange(train, traffic) + exchange(evaluate, traffic / 2)

    stack = max((sum(plan.run_bytes[p] for p in group.elements()) for group in groups), default=0)
    working = process.memory_info().rss
    memory = stack + (2 * resident + FLOWER_BYTES + workers * working if on_flower else working)
    counts = [study.design.total_runs for study in job.studies]
    return Cost(
        points=len(counts),
        runs=sum(counts),
        waiting=len(waiting),
        stacks=len(groups),
        where=f"on this machine ({options.engine} engine, {host.device.type})",
        memory=memory,
        disk=sum(count * sample.disk for count, sample in zip(counts, samples, strict=True)),
        seconds=seconds,
    )


def _sample(plan: Plan, host: Node, point: int) -> _Sample:
    study = plan.job.studies[point]
    (member,), arrays = start_stack(plan, [(point, 0)])
    seats = sampler(study).training_seats(member.roster, 0, 1).tolist()
    plain = Request(point, 0, 1, seats, from_array(arrays[member.key]))
    order = next(iter(member.aggregator.orders(plain)), plain)  # a strategy may send nothing
    everyone = replace(plain, seats=list(range(len(member.roster))))
    runs = min(study.design.total_runs, SAMPLE_RUNS)
    # A compressed run file: its headers, then for each record its table row and its losses.
    disk = 2500 + int(member.roster.sizes.sum() * (3 + 3.9 * len(study.evaluated_rounds)))
    return _Sample(
        train=_seconds_per_task(host.train, order, runs) * len(seats),
        evaluate=_seconds_per_task(host.evaluate, everyone, 1) * len(everyone.seats),
        traffic=plain.weights.nbytes * (1 + (len(seats) if order.reduce == "each" else 1)),
        disk=disk,
    )


def _seconds_per_task(work: Callable[[list[Request]], Any], order: Request, runs: int) -> float:
    """Time more and more tasks, since they get cheaper in bulk, until that takes a moment."""
    tasks, most = 1, len(order.seats) * runs
    while True:
        orders = [replace(order, seats=order.seats[:tasks])] * math.ceil(tasks / len(order.seats))
        seconds = math.inf
        for _ in range(2):  # the first time also pays for new memory and kernels
            start = time.perf_counter()
            work(orders)
            seconds = min(seconds, time.perf_counter() - start)
        if seconds > SAMPLE_SECONDS or tasks == most:
            return seconds / sum(len(own.seats) for own in orders)
        tasks = min(4 * tasks, most)
