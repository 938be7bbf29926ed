"""What the ServerApp does, whether `fedcmi run` submitted it or a plain `flwr run`."""

import io
import json
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from rich.console import Console

from fedcmi_flwr.engines.deployment import Outcome
from fedcmi_flwr.engines.driver import train
from fedcmi_flwr.engines.nodes import take_census, wait_for_nodes
from fedcmi_flwr.engines.plan import Plan, plan_for, prepare
from fedcmi_flwr.engines.preflight import with_ledger
from fedcmi_flwr.engines.simulation import resources
from fedcmi_flwr.engines.superlink import START_SECONDS
from fedcmi_flwr.errors import InputError, NodeLostError, RunError, explain
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import JOB_FILE, Job, make_job, make_options
from fedcmi_flwr.wire.events import Event, Listener

TABLE_WIDTH = 100  # a log has no terminal to ask


def serve_launcher(grid: Grid) -> None:
    """Run the job that came with the app, and say what happens in events."""
    _emit(Event("started", value=os.getpid()))
    try:
        job = Job.model_validate_json(JOB_FILE.read_bytes())
        if job.options.superlink:
            _emit(Event("done", json.dumps(asdict(_on_real_nodes(job, grid)))))
        else:
            job.enter_folder()
            _simulate(prepare(job, Catalog()), grid, _emit)
            _emit(Event("done"))
    except InputError as error:
        _emit(Event("bad-input", str(error)))
        raise
    except RunError as error:
        _emit(Event("node-lost" if isinstance(error, NodeLostError) else "failed", str(error)))
        raise
    except Exception as error:
        _emit(Event("failed", f"the ServerApp failed: {explain(error)}"))
        raise


def serve_plainly(grid: Grid, config: Mapping[str, Any]) -> None:
    """Run the study that the run config names, and write for a person who reads the log."""
    from fedcmi_flwr.report.closing import close

    address = os.environ.get("RAY_ADDRESS", "local")
    options = make_options(
        device=config["device"], ray_address=None if address == "local" else address
    )
    job = make_job(read_study(config["study"], {}), config["out"], options, {})
    plan = with_ledger(prepare(job, Catalog()))
    tenths = set()

    def say(event: Event) -> None:
        if event.kind != "progress":
            print(event.text)
        elif (tenth := int(10 * event.value)) not in tenths:
            tenths.add(tenth)
            print(f"{event.value:4.0%} of {job.study_file.name}, {event.text}")

    _simulate(plan, grid, say)
    close(Path(plan.job.out), Console(width=TABLE_WIDTH, color_system=None))


def _on_real_nodes(job: Job, grid: Grid) -> Outcome:
    from fedcmi_flwr.report.terminal import show
    from fedcmi_flwr.results.verbs import analyze, divergence

    _emit(Event("status", "Asking the nodes what they hold"))
    pools, placement = take_census(job, grid)
    train(plan_for(job, pools), grid, placement, _emit)
    analysis, table = analyze(job.out), io.StringIO()
    show(analysis, Console(file=table, width=TABLE_WIDTH))
    digest = Ledger(job.out).digest
    return Outcome(table.getvalue(), socket.gethostname(), job.out, digest, divergence(analysis))


def _simulate(plan: Plan, grid: Grid, listener: Listener) -> None:
    options = plan.job.options
    nodes = wait_for_nodes(grid, options.nodes or 1, START_SECONDS)
    if options.ray_address:
        from fedcmi_flwr.engines.cluster import check_hosts, count_actors, working_hosts

        hosts = working_hosts()
        listener(Event("status", f"Checking the code and data on {len(hosts)} hosts"))
        check_hosts(plan, hosts)
        gpus_each = resources(options).gpus_each
        if options.device == "auto" and not gpus_each and count_actors(hosts, 1):
            listener(Event("note", "The cluster has GPUs. To use them, add --gpus-per-client."))
        actors = count_actors(hosts, gpus_each)
        if not actors:
            raise InputError("the Ray cluster has no GPU to give a client")
        nodes = sorted(grid.get_node_ids())[:actors]
    # By default the simulation's grid looks for replies only ten times a second.
    vars(grid)["pull_interval"] = 0.005
    train(plan, grid, SimulatedNodes(nodes), listener)


def _emit(event: Event) -> None:
    sys.stdout.write(event.to_line() + "\n")  # in one piece, as other threads log too
    sys.stdout.flush()
