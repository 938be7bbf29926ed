"""Where a study runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from flwr.serverapp import Grid

from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.engines.resuming import as_begun, open_ledger, pending
from fedcmi_flwr.strategies.loop import train
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener


@dataclass(frozen=True)
class Outcome:
    """A finished ledger. If the launcher cannot see its files, the ServerApp says what it holds."""

    path: str
    host: str = ""  # empty if it can
    digest: str = ""  # of its manifest
    table: str = ""
    divergence: str = ""


class Engine(Protocol):
    """`check` and `launch` run in the launcher, and `connect` wherever the server does.

    Example:
        class Batch(Simulation):  # then name it in `choice.engine_of`, and in `Options.mode`
            def run(self, plan, catalog, listener):
                ...  # start a ServerApp somewhere, and hand its events to the listener
    """

    def check(self, job: Job) -> None:
        """Refuse options that cannot work, before anything is read or started."""

    def launch(self, job: Job, listener: Listener) -> Outcome:
        """Train what the job's ledger lacks."""

    def connect(self, given: Any, grid: Grid, listener: Listener) -> tuple[Plan, Connection]:
        """Wait for the nodes. `given` is what `launch` sent: a plan, or else the job."""


def serve(plan: Plan, connection: Connection, listener: Listener) -> Path:
    """The server's work, on any engine."""
    with open_ledger(plan, listener) as ledger:
        plan = as_begun(plan, ledger)
        shares: dict[tuple[int, int], float] = {}

        def progress(done: dict[tuple[int, int], float], text: str) -> None:
            shares.update(done)
            listener(Event("progress", text, sum(shares.values()) / len(shares)))

        while runs := pending(plan, listener, ledger):
            shares.update(dict.fromkeys(runs, 0.0))
            train(plan.job, plan.points, ledger, connection, runs, progress, listener)
    return ledger.path
