"""The Flower ServerApp, whether `fedcmi run` submitted it or a plain `flwr run`."""

import io
import json
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from rich.console import Console

from fedcmi_flwr.api import finish
from fedcmi_flwr.engines.choice import engine_of
from fedcmi_flwr.engines.flower_run import sent_plan
from fedcmi_flwr.errors import InputError, NodeLostError, RunError, explain
from fedcmi_flwr.helpers.global_state import quickly
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.events import Event

TABLE_WIDTH = 100  # a log has no terminal to ask

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if "study" in context.run_config:
        _serve_plainly(grid, context.run_config)
        return
    _emit(Event("started", value=os.getpid()))
    try:
        _emit(Event("done", _serve_launcher(grid)))
    except InputError as error:
        _emit(Event("bad-input", str(error)))
        raise
    except RunError as error:
        _emit(Event("node-lost" if isinstance(error, NodeLostError) else "failed", str(error)))
        raise
    except Exception as error:
        _emit(Event("failed", f"the ServerApp failed: {explain(error)}"))
        raise


def _serve_launcher(grid: Grid) -> str:
    """Run what the launcher sent. If that may not see the ledger, give the outcome as JSON."""
    with quickly():
        from fedcmi_flwr.engines.engine import Outcome, serve

    if plan := sent_plan():
        serve(*engine_of(plan.job.options).connect(plan, grid, _emit), _emit)
        return ""
    job, table, divergence = job_delivery.from_app(), io.StringIO(), ""
    path = str(serve(*engine_of(job.options).connect(job, grid, _emit), _emit))
    try:
        finish(Outcome(path), Console(file=table, width=TABLE_WIDTH), report=False)
    except RunError as error:
        divergence = str(error)
    outcome = Outcome(path, socket.gethostname(), Ledger(path).digest, table.getvalue(), divergence)
    return json.dumps(asdict(outcome))


def _serve_plainly(grid: Grid, config: Mapping[str, Any]) -> None:
    """Run the study that the run config names, and write for a person who reads the log."""
    from fedcmi_flwr.engines.engine import Outcome, serve
    from fedcmi_flwr.engines.plan import plan_simulation
    from fedcmi_flwr.engines.resuming import with_ledger

    address = os.environ.get("RAY_ADDRESS", "local")
    options = make_options(
        device=config["device"], ray_address=None if address == "local" else address
    )
    job, tenths = make_job(read_study(config["study"], {}), config["out"], options, {}), set()

    def say(event: Event) -> None:
        if event.kind != "progress":
            print(event.text)
        elif (tenth := int(10 * event.value)) not in tenths:
            tenths.add(tenth)
            print(f"{event.value:4.0%} of {job.study_file.name}, {event.text}")

    plan = with_ledger(plan_simulation(job, Catalog(), say))
    path = serve(*engine_of(options).connect(plan, grid, say), say)
    finish(Outcome(str(path)), Console(width=TABLE_WIDTH, color_system=None))


def _emit(event: Event) -> None:
    sys.stdout.write(event.to_line() + "\n")  # in one piece, as other threads log too
    sys.stdout.flush()
