"""The `flower` engine on a SuperLink whose nodes hold their own data."""

import io
import json
import os
import socket
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from flwr.serverapp import Grid
from rich.console import Console

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.engines.patient_grid import PatientGrid
from fedcmi_flwr.engines.processes import QUIET, ProcessGroup
from fedcmi_flwr.engines.submit import submit
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.running.ending import FarLedger, finish
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import check_connection

TABLE_WIDTH = 100  # a log has no terminal to ask


def check_job(job: Job) -> None:
    """Refuse what real nodes cannot do, before anything is started."""
    if not Path(job.out).is_absolute():
        raise InputError("--superlink needs --out, as an absolute path on the ServerApp's host")
    if any(point.grid for point in job.study_file.points):
        raise InputError(
            "tune: real nodes cannot be set aside for pilot runs. Tune on other nodes or in a "
            "simulation, and give the values."
        )
    for study in job.studies:
        if study.population.partition != "natural":
            raise InputError(
                '--superlink: each node is a client, so population.partition is "natural". Remove '
                "that key, and any built-in data.source."
            )
        if study.train.centralized:
            raise InputError("--superlink: train.centralized would take records from their nodes")


def deploy(job: Job, listener: Listener) -> Path | FarLedger:
    """Run a job on the connection that the user's Flower config has under its name."""
    check_job(job)
    if problem := check_connection(job.options.superlink or ""):
        raise InputError(f"--superlink: {problem}")
    env = {**QUIET, **os.environ}
    if "FLWR_HOME" in env:  # `flwr` is started in another folder
        env["FLWR_HOME"] = str(Path(env["FLWR_HOME"]).absolute())
    cache_folder().mkdir(parents=True, exist_ok=True)
    log = cache_folder() / "superlink.log"
    log.unlink(missing_ok=True)
    with ProcessGroup() as group:
        return run_on_nodes(job, group, env, log, listener)


def run_on_nodes(
    job: Job, group: ProcessGroup, env: Mapping[str, str], log: Path, listener: Listener
) -> Path | FarLedger:
    """Submit a job, and return its ledger's folder, or what is known of one on another host."""
    listener(Event("status", "Submitting the study"))
    far = FarLedger(**json.loads(submit(job, group, env, log, listener).text))
    here = Ledger.find(job.out)
    return here.path if here and here.digest == far.digest else far


def serve_nodes(job: Job, grid: Grid, listener: Listener) -> str:
    """Train a job in the ServerApp, and return a `FarLedger` as JSON."""
    from fedcmi_flwr.engines.real_nodes import PATIENCE, Nodes, train_on_nodes  # it brings torch

    nodes = Nodes(grid, job.options.timeout or PATIENCE, {})
    nodes.grid = PatientGrid(grid, nodes.name, listener)
    train_on_nodes(job, nodes, listener)
    table, divergence = io.StringIO(), ""
    try:
        finish(Path(job.out), Console(file=table, width=TABLE_WIDTH), report=False)
    except RunError as error:
        divergence = str(error)
    host, digest = socket.gethostname(), Ledger(job.out).digest
    return json.dumps(asdict(FarLedger(job.out, host, digest, table.getvalue(), divergence)))
