"""The engine without Ray: the same strategy and ClientApp, joined by function calls."""

from collections.abc import Iterable
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedcmi_flwr.clients.app import make_app
from fedcmi_flwr.clients.devices import gpus_for, no_gpu, within_cores
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.engine import Outcome, serve
from fedcmi_flwr.engines.forks import Forks
from fedcmi_flwr.engines.plan import Plan, plan_simulation
from fedcmi_flwr.engines.resuming import open_ledger, unfinished, way_on, with_ledger
from fedcmi_flwr.engines.shares import local_processes
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import FIRST_NODE, StandInGrid, flower_logging_to, stamp


class LocalGrid(StandInGrid):
    def __init__(self, node: Node, nodes: int = 1) -> None:
        super().__init__(list(range(FIRST_NODE, FIRST_NODE + nodes)))
        self._app = make_app(lambda message, context: node)
        self.forks = Forks(self._deliver)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent = list(messages)
        for message in sent:
            stamp(message)
        return self.forks.deliver(sent)

    def _deliver(self, message: Message) -> Message:
        context = Context(
            message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {}
        )
        try:
            return self._app(message, context)
        except (InputError, RunError) as error:
            raise RunError(f"a client failed: {error}") from error


class LocalEngine:
    """Also what all simulations share: the launcher reads the data, and makes the plan."""

    def check(self, job: Job) -> None:
        gpus = gpus_for(job.options)
        if job.options.gpus_per_client and not gpus.count:
            raise InputError(f"--gpus-per-client: {no_gpu(gpus)}. Leave it out to use the CPU.")

    @within_cores()
    def launch(self, job: Job, listener: Listener) -> Outcome:
        if not job.options.ray_address and (gpus := gpus_for(job.options)).fault:
            listener(Event("note", f"Training on the CPU: {no_gpu(gpus)}"))
        catalog = Catalog(job.datasets)
        plan = with_ledger(plan_simulation(job, catalog, listener))
        # Whoever trains takes the lock again. This is to refuse a ledger before Flower starts.
        with open_ledger(plan, listener) as ledger:
            waiting = unfinished(plan, ledger)
        try:
            if waiting:
                self.run(plan, catalog, listener)
        except RunError as error:
            raise RunError(f"{error}\n{way_on(plan, ledger, error)}") from error
        return Outcome(str(ledger.path))

    def run(self, plan: Plan, catalog: Catalog, listener: Listener) -> None:
        processes = local_processes(plan)
        grid = LocalGrid(Node(plan.job, catalog, processes), plan.job.options.nodes or processes)
        # The forks come first, so that they do not inherit the ledger's lock.
        with flower_logging_to(Path(plan.job.out, LOG)), grid.forks.running(processes - 1):
            serve(*self.connect(plan, grid, listener), listener)

    def connect(self, given: Plan, grid: Grid, listener: Listener) -> tuple[Plan, Connection]:
        return given, Connection(grid, SimulatedNodes(list(grid.get_node_ids())))
