"""The server's work, which is the same on every engine."""

import time

from flwr.serverapp import Grid

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.ledger import LedgerWriter
from fedcmi_flwr.planning.plan import ModelPlan
from fedcmi_flwr.running.recipe import RunId
from fedcmi_flwr.running.runner import Progress, complete
from fedcmi_flwr.strategies.loop import train
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.wire.events import Listener


def serve(plan: ModelPlan, connection: Connection, listener: Listener) -> None:
    """Train what the plan's ledger lacks, on the nodes of a connection."""

    def train_runs(runs: list[RunId], ledger: LedgerWriter, progress: Progress) -> None:
        points = plan.with_trainers_of(ledger.manifest).points
        train(plan.job, points, ledger, connection, runs, progress, listener)

    complete(plan, train_runs, listener)


def wait_for_nodes(grid: Grid, count: int, timeout: float) -> list[int]:
    """Return the ids of the grid's nodes, once there are at least `count`."""
    deadline = time.monotonic() + timeout
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise RunError(f"only {len(nodes)} of {count} nodes joined within {timeout:g} s")
        time.sleep(0.05)
    return nodes
