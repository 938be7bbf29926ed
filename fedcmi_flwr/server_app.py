"""The Flower ServerApp, for a plain `flwr run` and for real nodes.

The rounds are in `strategies/`. `engines/simulation.py` serves `fedcmi run`'s own simulation.
"""

import os
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from rich.console import Console

from fedcmi_flwr.engines.deployment import TABLE_WIDTH, serve_nodes
from fedcmi_flwr.engines.simulation import serve_simulation
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.planning.plan import plan_simulation
from fedcmi_flwr.report.progress import progress_bar
from fedcmi_flwr.running.ending import finish
from fedcmi_flwr.running.resuming import with_ledger
from fedcmi_flwr.running.tuning import is_tuned
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options
from fedcmi_flwr.wire import job_delivery
from fedcmi_flwr.wire.events import Event, emit, emitting_errors

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if "study" in context.run_config:
        simulate(grid, *(str(context.run_config[key]) for key in ("study", "out", "device")))
    else:  # `fedcmi run --superlink` put a job in the app, and reads our events in the log
        with emitting_errors():
            emit(Event("done", serve_nodes(job_delivery.from_app(), grid, emit)))


def simulate(grid: Grid, study: str, out: str, device: str) -> None:
    """Run the study that the run config names, and write for a person who reads the log."""
    address = os.environ.get("RAY_ADDRESS", "local")
    options = make_options(device=device, ray_address=None if address == "local" else address)
    job = make_job(read_study(study, {}), out, options, {})
    if is_tuned(job):
        raise InputError("tune: a plain `flwr run` trains no pilot runs. Use `fedcmi run`.")
    console = Console(width=TABLE_WIDTH, force_terminal=False)
    with progress_bar(console) as listener:
        plan = with_ledger(plan_simulation(job, Catalog(), listener))
        serve_simulation(plan, grid, listener)
    finish(Path(plan.job.out), console)
