"""The `flower` engine on a SuperLink whose nodes hold their own data."""

import io
import json
import os
import socket
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from rich.console import Console

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.engines.processes import QUIET, ProcessGroup
from fedcmi_flwr.engines.serving import serve, wait_for_nodes
from fedcmi_flwr.engines.submit import submit
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.planning.plan import ModelPlan, plan_for_nodes
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.running.ending import FarLedger, finish
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.sampling.populations import drops_most, least_clients, least_records
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.strategies.placement import RealNodes
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import check_connection

PATIENCE = 600.0  # seconds, unless --timeout says otherwise
TABLE_WIDTH = 100  # a log has no terminal to ask


def check_job(job: Job) -> None:
    """Refuse what real nodes cannot do, before anything is started."""
    if not Path(job.out).is_absolute():
        raise InputError("--superlink needs --out, as an absolute path on the ServerApp's host")
    for study in job.studies:
        if study.population.partition != "natural":
            raise InputError(
                '--superlink: each node is a client, so set population.partition = "natural"'
            )
        if study.train.centralized:
            raise InputError("--superlink: train.centralized would take records from their nodes")
        if study.data.classes is None and study.data.task in (None, "classes"):
            raise InputError(
                "--superlink: the server sees no labels, so declare data.classes, or a "
                'data.task such as "regression"'
            )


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
    serve(*connect(job, grid, listener), listener)
    table, divergence = io.StringIO(), ""
    try:
        finish(Path(job.out), Console(file=table, width=TABLE_WIDTH), report=False)
    except RunError as error:
        divergence = str(error)
    host, digest = socket.gethostname(), Ledger(job.out).digest
    return json.dumps(asdict(FarLedger(job.out, host, digest, table.getvalue(), divergence)))


def connect(job: Job, grid: Grid, listener: Listener) -> tuple[ModelPlan, Connection]:
    """Wait for the nodes, and plan for a pool of them in the order of their names."""
    listener(Event("status", "Asking the nodes what they hold"))
    timeout = job.options.timeout or PATIENCE
    # A ledger goes on with the nodes that it started with, and with no others.
    ledger = Ledger.find(job.out)
    known = (ledger.manifest.points[0].facts.pool if ledger else None) or []
    needed = max(*map(least_clients, job.studies), job.options.nodes or 0, len(known))
    try:
        nodes = wait_for_nodes(grid, needed, timeout)
    except RunError:
        if not known:
            raise
        nodes = sorted(grid.get_node_ids())  # asking those who are here tells who is not
    holdings, ids = _ask(grid, nodes, timeout)
    if absent := ", ".join(name for name in known if name not in ids):
        raise RunError(f"the ledger was started with nodes that have not joined: {absent}")
    pools = [
        _pool(study, [holdings[name][point] for name in known or sorted(ids)])
        for point, study in enumerate(job.studies)
    ]
    digests = {name: [pool.data_hash for pool in held] for name, held in holdings.items()}
    connection = Connection(grid, RealNodes(ids, digests), timeout=timeout)
    return plan_for_nodes(job, pools, listener), connection


def _ask(
    grid: Grid, nodes: list[int], timeout: float
) -> tuple[dict[str, list[PoolInfo]], dict[str, int]]:
    """Return, by each node's name, what it holds at each point, and its id."""
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    holdings, ids = {}, {}
    for reply in exchange(grid, queries, "node {}".format, timeout):
        pools = []
        for keys in json.loads(str(reply.content.config_records["pools"]["json"])):
            keys = {key: tuple(v) if isinstance(v, list) else v for key, v in keys.items()}
            pools.append(PoolInfo(Schema.from_keys(keys.pop("schema")), **keys))
        (name,) = pools[0].names
        if name in ids:
            raise RunError(
                f"""two nodes are called {name}: add name="..." to their --node-config"""
            )
        holdings[name], ids[name] = pools, reply.metadata.src_node_id
    return holdings, ids


def _pool(study: Study, nodes: list[PoolInfo]) -> PoolInfo:
    schemas = [node.schema for node in nodes]
    usual = max(schemas, key=schemas.count)
    for node in nodes:
        (name,), (size,) = node.names, node.sizes
        if difference := usual.difference(node.schema):
            raise RunError(f"node {name} does not match the others: {difference}")
        if size < least_records(study):
            raise RunError(
                f"node {name} has too few records: {size}, and population.samples "
                f"needs {least_records(study)}"
            )
    return replace(
        nodes[0],
        data_hash=text_digest(json.dumps([(node.names, node.data_hash) for node in nodes])),
        sampling="independent" if study.population.independent else "pool",
        names=tuple(node.names[0] for node in nodes),
        sizes=tuple(node.sizes[0] for node in nodes),
        missing=tuple(counts for node in nodes for counts in node.missing),
        warnings=(
            *(
                Remark(code, f"Node {node.names[0]}: {text}")
                for node in nodes
                for code, text in map(tuple, node.warnings)
            ),
            *drops_most(study, [node.sizes[0] for node in nodes]),
        ),
    )
