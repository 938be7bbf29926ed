"""Flower's simulation, in a process of ours that opens no SuperLink. That process runs `main`."""

import contextlib
import importlib
import json
import math
import pickle
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcmi_flwr.clients.hosting import import_node
from fedcmi_flwr.engines import cluster
from fedcmi_flwr.engines.processes import ProcessGroup, flower_environment, ray_environment
from fedcmi_flwr.engines.submit import follow
from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.helpers.global_state import quickly
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.study.job import Options
from fedcmi_flwr.wire import internals, job_delivery
from fedcmi_flwr.wire.events import Event, Listener, emit, emitting_errors

if TYPE_CHECKING:
    from fedcmi_flwr.planning.plan import ModelPlan

MOST_NODES = 32  # on one machine; with more cores, each actor gets several
CLUSTER_NODES = 256  # the server uses as many of them as there turn out to be actors
RESTARTS, START_SECONDS = 3, 120


@dataclass(frozen=True)
class Actors:
    """Ray's actors, each of which is one simulated node."""

    count: int
    cpus_each: int
    gpus_each: float
    gpus: int | None  # on this machine; None for a cluster, which has its own

    @classmethod
    def of(cls, options: Options, gpus: int) -> Self:
        """Give each actor a share of this machine's `gpus` or else its cores."""
        per_gpu = int(1 / (options.gpus_per_client or 1))
        if options.ray_address:
            # At 0.4, Flower would make five actors for two GPUs, and Ray could place only four.
            share = 1 / per_gpu if options.gpus_per_client or options.device == "cuda" else 0
            return cls(options.nodes or CLUSTER_NODES, 1, share, None)
        if gpus:
            count = min(gpus * per_gpu, options.nodes or MOST_NODES)
            return cls(count, 1, options.gpus_per_client or 1.0, gpus)
        cores = usable_cores()
        count = options.nodes or cores // math.ceil(cores / MOST_NODES)
        return cls(count, max(1, cores // count), 0.0, 0)


def train(plan: "ModelPlan", actors: Actors, listener: Listener) -> None:
    """Complete the plan's ledger. Flower never replaces a dead actor, so losing one starts anew."""
    plan = replace(plan, job=plan.job.with_options(nodes=actors.count))
    for restarts_left in reversed(range(RESTARTS + 1)):
        listener(Event("status", "Starting Flower"))
        try:
            with ProcessGroup() as group:
                is_done = _simulate(group, plan, actors, listener)
            break
        except NodeLostError as error:
            if not restarts_left:
                raise
            listener(Event("note", f"{error}\nStarting a new Flower run from the checkpoint."))
    if not is_done:
        raise NodeLostError(f"the ServerApp died. See {Path(plan.job.out, LOG)}")


def _simulate(group: ProcessGroup, plan: "ModelPlan", actors: Actors, listener: Listener) -> bool:
    env = flower_environment(group.scratch) | ray_environment(plan.job.options.ray_address)
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(actors))]
    server = group.start(command, env, None, subprocess.PIPE)
    assert server.stdin
    with quickly():  # while there is nothing else to do
        importlib.import_module("fedcmi_flwr.report.files")
    # The plan may hold records, so it goes through a pipe: a kill could leave a file behind.
    with contextlib.suppress(BrokenPipeError), server.stdin:
        pickle.dump(plan, server.stdin.buffer)  # type: ignore[attr-defined]
    return follow(server, Path(plan.job.out, LOG), listener) is not None


def serve_simulation(plan: "ModelPlan", grid: Grid, listener: Listener) -> None:
    """Wait for Ray and the simulated nodes, and train on them."""
    import ray

    from fedcmi_flwr.engines.serving import serve, wait_for_nodes  # these bring torch
    from fedcmi_flwr.strategies.placement import SimulatedNodes
    from fedcmi_flwr.strategies.rounds import Connection

    options, deadline = plan.job.options, time.monotonic() + START_SECONDS
    while not ray.is_initialized():  # Flower connects in another thread, and tries for ever
        if time.monotonic() > deadline:
            raise RunError(f"Ray could not be started or joined within {START_SECONDS} s")
        time.sleep(0.05)
    plan.job.enter_folder()
    nodes = wait_for_nodes(grid, options.nodes or 1, START_SECONDS)
    if options.ray_address:
        nodes = nodes[: cluster.check_hosts(plan, Actors.of(options, 0).gpus_each, listener)]
    internals.wake_on_messages(grid)
    config = {"job": job_delivery.to_ray(plan.job)}
    serve(plan, Connection(grid, SimulatedNodes(nodes), config, options.timeout), listener)


def main(actors: Actors) -> None:
    """Simulate the plan on standard input. Ray starts while reading it imports torch."""
    server_app = ServerApp()

    @server_app.main()
    def serve_launcher(grid: Grid, context: Context) -> None:
        with emitting_errors():
            with quickly():
                plan = pickle.load(sys.stdin.buffer)
            serve_simulation(plan, grid, emit)
            emit(Event("done"))

    resources = {"num_cpus": actors.cpus_each, "num_gpus": actors.gpus_each}
    config: dict[str, Any] = {"client_resources": resources}
    if actors.gpus is not None:
        config["init_args"] = {"num_cpus": actors.count * actors.cpus_each, "num_gpus": actors.gpus}
    with emitting_errors():
        with quickly():
            from flwr.simulation import run_simulation

            client_app = importlib.import_module("fedcmi_flwr.client_app").app
        if actors.gpus is not None:
            internals.start_ray_lightly(import_node)
        run_simulation(server_app, client_app, actors.count, backend_config=config)


if __name__ == "__main__":
    main(Actors(**json.loads(sys.argv[1])))
