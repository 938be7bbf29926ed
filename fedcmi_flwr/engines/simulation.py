"""The `flower` engine's simulation, on this machine's own Ray."""

import importlib
import time
from dataclasses import replace
from pathlib import Path

from flwr.serverapp import Grid

from fedcmi_flwr.clients.devices import gpus_for
from fedcmi_flwr.engines.flower_run import MOST_NODES, FlowerRun, Resources
from fedcmi_flwr.engines.local import LocalEngine
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.shares import is_small
from fedcmi_flwr.engines.superlink import START_SECONDS, wait_for_nodes
from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.helpers.global_state import quickly
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.study.job import Options
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import wake_on_messages

RESTARTS = 3


class Simulation(LocalEngine):
    def __init__(self, started: FlowerRun | None = None) -> None:
        self._started = started

    def resources(self, options: Options) -> Resources:
        """One simulated node for each Ray actor: a core each, or a share of a GPU."""
        fraction = options.gpus_per_client or 1.0
        if gpus := gpus_for(options).count:
            nodes = min(gpus * int(1 / fraction), options.nodes or MOST_NODES)
            return Resources(nodes, 1, fraction, gpus)
        return Resources.of_cores(options)

    def environment(self, options: Options) -> dict[str, str]:
        """What Flower's processes get beside the private environment."""
        return {}

    def run(self, plan: Plan, catalog: Catalog, listener: Listener) -> None:
        """Flower never replaces a dead actor, so losing one starts anew from the checkpoint."""
        catalog.keep([])  # the nodes read the data themselves
        options = plan.job.options
        shares = self.resources(options)
        needs_one = shares.gpus == 0 and not options.nodes and is_small(plan)
        plan = replace(plan, job=plan.job.with_options(nodes=1 if needs_one else shares.nodes))
        for restarts_left in reversed(range(RESTARTS + 1)):
            listener(Event("status", "Starting Flower"))
            started, self._started = self._started, None
            try:
                with started or FlowerRun(shares, self.environment(options)) as flower:
                    flower.send(plan, Path(plan.job.out, LOG))
                    with quickly():  # while there is nothing else to do
                        importlib.import_module("fedcmi_flwr.report.files")
                    flower.follow(listener)
                break
            except NodeLostError as error:
                if not restarts_left:
                    raise
                listener(Event("note", f"{error}\nStarting a new Flower run from the checkpoint."))

    def connect(self, given: Plan, grid: Grid, listener: Listener) -> tuple[Plan, Connection]:
        import ray

        given.job.enter_folder()
        nodes = wait_for_nodes(grid, given.job.options.nodes or 1, START_SECONDS)
        nodes = nodes[: given.job.options.nodes]
        deadline = time.monotonic() + START_SECONDS
        while not ray.is_initialized():  # Flower connects in another thread, and tries for ever
            if time.monotonic() > deadline:
                raise RunError(f"Ray could not be started or joined within {START_SECONDS} s")
            time.sleep(0.05)
        wake_on_messages(grid)
        config = {"job": job_delivery.to_ray(given.job)}
        return given, Connection(grid, SimulatedNodes(nodes), config, given.job.options.timeout)
