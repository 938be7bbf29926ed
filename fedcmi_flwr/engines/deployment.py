"""The `flower` engine on a SuperLink whose nodes hold their own data."""

import json
import os
from dataclasses import replace
from pathlib import Path

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.engines.engine import Outcome
from fedcmi_flwr.engines.plan import Plan, plan_for_nodes
from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.engines.submit import Submission
from fedcmi_flwr.engines.superlink import QUIET, Link, wait_for_nodes
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.remarks import Remark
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


class Deployment:
    def check(self, job: Job) -> None:
        if not Path(job.out).is_absolute():
            raise InputError("--superlink needs --out, as an absolute path on the ServerApp's host")
        for study in job.studies:
            if study.population.partition != "natural":
                raise InputError(
                    '--superlink: each node is a client, so set population.partition = "natural"'
                )
            if study.train.centralized:
                raise InputError(
                    "--superlink: train.centralized would need records to leave their nodes"
                )
            if study.data.classes is None and study.data.task in (None, "classes"):
                raise InputError(
                    "--superlink: the server sees no labels, so declare data.classes, or a "
                    'data.task such as "regression"'
                )

    def launch(self, job: Job, listener: Listener) -> Outcome:
        """Run on the connection that the user's own Flower config has under that name."""
        link = Link(job.options.superlink or "", {**QUIET, **os.environ}, {})
        if problem := check_connection(link.connection):
            raise InputError(f"--superlink: {problem}")
        if "FLWR_HOME" in link.env:  # `flwr` is started in another folder
            link.env["FLWR_HOME"] = str(Path(link.env["FLWR_HOME"]).absolute())
        cache_folder().mkdir(parents=True, exist_ok=True)
        log = cache_folder() / "superlink.log"
        log.unlink(missing_ok=True)
        with ProcessGroup() as group:
            return run_on(Submission(group, link, Log(log)), job, listener)

    def connect(self, given: Job, grid: Grid, listener: Listener) -> tuple[Plan, Connection]:
        """Each point's pool is the nodes in order of their names."""
        listener(Event("status", "Asking the nodes what they hold"))
        timeout = given.options.timeout or PATIENCE
        # A ledger goes on with the nodes that it started with, and with no others.
        ledger = Ledger.find(given.out)
        known = (ledger.manifest.points[0].facts.pool if ledger else None) or []
        needed = max(*map(least_clients, given.studies), given.options.nodes or 0, len(known))
        try:
            nodes = wait_for_nodes(grid, needed, timeout)
        except RunError:
            if not known:
                raise
            nodes = sorted(grid.get_node_ids())  # asking those who are here tells who is not
        own, ids = _ask(grid, nodes, timeout)
        if absent := [name for name in known if name not in own]:
            raise RunError(
                f"the ledger was started with nodes that have not joined: {', '.join(absent)}"
            )
        pools = [
            _pool(study, [own[name][point] for name in known or sorted(own)])
            for point, study in enumerate(given.studies)
        ]
        digests = {name: [pool.data_hash for pool in each] for name, each in own.items()}
        connection = Connection(grid, RealNodes(ids, digests), timeout=timeout)
        return plan_for_nodes(given, pools, listener), connection


def run_on(submission: Submission, job: Job, listener: Listener) -> Outcome:
    listener(Event("status", "Submitting the study"))
    far = Outcome(**json.loads(submission.start(job, []).follow(listener).text))
    here = Ledger.find(job.out)
    return Outcome(job.out) if here and here.digest == far.digest else far


def _ask(
    grid: Grid, nodes: list[int], timeout: float
) -> tuple[dict[str, list[PoolInfo]], dict[str, int]]:
    """By each node's name: what it holds at each point, and its id."""
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    own, ids = {}, {}
    for reply in exchange(grid, queries, "node {}".format, timeout):
        pools = []
        for keys in json.loads(str(reply.content.config_records["pools"]["json"])):
            keys = {key: tuple(v) if isinstance(v, list) else v for key, v in keys.items()}
            pools.append(PoolInfo(Schema.from_keys(keys.pop("schema")), **keys))
        (name,) = pools[0].names
        if name in own:
            raise RunError(
                f"""two nodes are called {name}: add name="..." to their --node-config"""
            )
        own[name], ids[name] = pools, reply.metadata.src_node_id
    return own, ids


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
