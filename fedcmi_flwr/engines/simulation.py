"""The `flower` engine's simulation: on this machine's own Ray, or on a cluster."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.engines.submit import Submission
from fedcmi_flwr.engines.superlink import is_listening, private_environment, start_link
from fedcmi_flwr.errors import InputError, NodeLostError
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.study.job import Job, Options
from fedcmi_flwr.wire.events import Event, Listener

MOST_NODES = 32  # on one machine; with more cores, each actor gets several
CLUSTER_NODES = 256  # the ServerApp uses as many of them as there turn out to be actors
RESTARTS = 3


@dataclass(frozen=True)
class Resources:
    nodes: int
    cpus_each: int
    gpus_each: float
    gpus: int  # on this machine

    def flags(self, *, cluster: bool) -> list[str]:
        keys = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.cpus_each,
            "client-resources-num-gpus": self.gpus_each,
        }
        if not cluster:  # a cluster has its own
            keys |= {
                "init-args-num-cpus": self.nodes * self.cpus_each,
                "init-args-num-gpus": self.gpus,
            }
        return ["--federation-config", " ".join(f"{key}={value}" for key, value in keys.items())]


def resources(options: Options) -> Resources:
    """One simulated node for each Ray actor: a core each, or a share of a GPU."""
    fraction = options.gpus_per_client
    if fraction and options.device == "cpu":
        raise InputError("--gpus-per-client contradicts --device cpu")
    if options.ray_address:
        # At 0.4, Flower would make five actors for two GPUs, and Ray could place only four.
        share = 1 / int(1 / fraction) if fraction else float(options.device == "cuda")
        return Resources(options.nodes or CLUSTER_NODES, 1, share, 0)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    if fraction and not gpus:
        raise InputError("--gpus-per-client: torch finds no GPU here. Leave it out to use the CPU.")
    if gpus:
        nodes = min(gpus * int(1 / (fraction or 1)), options.nodes or MOST_NODES)
        return Resources(nodes, 1, fraction or 1.0, gpus)
    nodes = options.nodes or cores // math.ceil(cores / MOST_NODES)
    return Resources(nodes, max(1, cores // nodes), 0.0, 0)


def check_cluster(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--ray-address: expected HOST:PORT, not {address}")
    if not is_listening(host, int(port)):
        raise InputError(f"--ray-address: nothing answers at {address}")


def simulate(job: Job, listener: Listener) -> None:
    """Flower never replaces a dead actor, so losing one starts a new run from the checkpoint."""
    for restarts_left in reversed(range(RESTARTS + 1)):
        try:
            _simulate_once(job, listener)
        except NodeLostError as error:
            if not restarts_left:
                raise
            listener(Event("note", f"{error}\nStarting a new Flower run from the checkpoint."))
        else:
            return


def _simulate_once(job: Job, listener: Listener) -> None:
    options, shares = job.options, resources(job.options)
    job = job.with_options(nodes=shares.nodes)
    listener(Event("status", "Starting Flower"))
    log = Log(Path(job.out, LOG))
    with ProcessGroup() as group:
        env = private_environment(group.scratch)
        if options.ray_address:
            env |= {"RAY_ADDRESS": options.ray_address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        link, _ = start_link(group, env, log, ["--insecure", "--simulation"])
        flags = shares.flags(cluster=bool(options.ray_address))
        Submission(group, link, log).run(job, flags, listener)
