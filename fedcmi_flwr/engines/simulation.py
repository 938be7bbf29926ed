"""The `flower` engine's simulation, on this machine's own Ray."""

import math
import os
import pickle
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from flwr.serverapp import Grid

from fedcmi_flwr.engines.local import Local
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.engines.submit import Submission
from fedcmi_flwr.engines.superlink import (
    START_SECONDS,
    private_environment,
    start_link,
    wait_for_nodes,
)
from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.loop import Connection
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.study.job import Options
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import poll_often

MOST_NODES = 32  # on one machine; with more cores, each actor gets several
RESTARTS = 3


@dataclass(frozen=True)
class Resources:
    nodes: int
    cpus_each: int
    gpus_each: float
    gpus: int | None  # on this machine; None for a cluster, which has its own

    @property
    def flags(self) -> list[str]:
        keys = {
            "num-supernodes": self.nodes,
            "client-resources-num-cpus": self.cpus_each,
            "client-resources-num-gpus": self.gpus_each,
        }
        if self.gpus is not None:
            keys |= {
                "init-args-num-cpus": self.nodes * self.cpus_each,
                "init-args-num-gpus": self.gpus,
            }
        return ["--federation-config", " ".join(f"{key}={value}" for key, value in keys.items())]


class Simulation(Local):
    def resources(self, options: Options) -> Resources:
        """One simulated node for each Ray actor: a core each, or a share of a GPU."""
        cores = (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
        fraction = options.gpus_per_client or 1.0
        if gpus := 0 if options.device == "cpu" else torch.cuda.device_count():
            return Resources(
                min(gpus * int(1 / fraction), options.nodes or MOST_NODES), 1, fraction, gpus
            )
        nodes = options.nodes or cores // math.ceil(cores / MOST_NODES)
        return Resources(nodes, max(1, cores // nodes), 0.0, 0)

    def environment(self, options: Options) -> dict[str, str]:
        """What Flower's processes get beside the private environment."""
        return {}

    def run(self, plan: Plan, catalog: Catalog, listener: Listener) -> None:
        """Flower never replaces a dead actor, so losing one starts anew from the checkpoint."""
        catalog.keep([])  # the nodes read the data themselves
        for restarts_left in reversed(range(RESTARTS + 1)):
            try:
                self._run_once(plan, listener)
                break
            except NodeLostError as error:
                if not restarts_left:
                    raise
                listener(Event("note", f"{error}\nStarting a new Flower run from the checkpoint."))

    def _run_once(self, plan: Plan, listener: Listener) -> None:
        options = plan.job.options
        shares, log = self.resources(options), Log(Path(plan.job.out, LOG))
        listener(Event("status", "Starting Flower"))
        with ProcessGroup() as group:
            # Beside the app, not in it: Flower allows an app 10 MiB, and a model may be larger.
            file = group.scratch / "plan.pickle"
            file.write_bytes(
                pickle.dumps(replace(plan, job=plan.job.with_options(nodes=shares.nodes)))
            )
            env = private_environment(group.scratch) | self.environment(options)
            link, _ = start_link(
                group, env | {PLAN: str(file)}, log, ["--insecure", "--simulation"]
            )
            Submission(group, link, log).run(None, shares.flags, listener)

    def connect(self, given: Plan, grid: Grid, listener: Listener) -> tuple[Plan, Connection]:
        import ray

        given.job.enter_folder()
        nodes = wait_for_nodes(grid, given.job.options.nodes or 1, START_SECONDS)
        deadline = time.monotonic() + START_SECONDS
        while not ray.is_initialized():  # Flower connects in another thread, and tries for ever
            if time.monotonic() > deadline:
                raise RunError(f"Ray could not be started or joined within {START_SECONDS} s")
            time.sleep(0.05)
        poll_often(grid)
        config = {"job": job_delivery.to_ray(given.job)}
        return given, Connection(grid, SimulatedNodes(nodes), config, given.job.options.timeout)


PLAN = "FEDCMI_PLAN"  # names the file in which the launcher left its plan for the ServerApp


def sent_plan() -> Plan | None:
    """Only this program writes that file, in a folder that only its user can open."""
    return pickle.loads(Path(os.environ[PLAN]).read_bytes()) if PLAN in os.environ else None
