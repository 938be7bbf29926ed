"""The ServerApp's view of real nodes: who has joined, and what each of them holds."""

import json
import time
from dataclasses import replace
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.sampling.populations import least_clients, least_records
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.strategies.placement import RealNodes
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study


def wait_for_nodes(grid: Grid, count: int, timeout: float) -> list[int]:
    deadline = time.monotonic() + timeout
    while len(nodes := sorted(grid.get_node_ids())) < count:
        if time.monotonic() > deadline:
            raise RunError(f"only {len(nodes)} of {count} nodes joined within {timeout:g} s")
        time.sleep(0.2)
    return nodes


def take_census(job: Job, grid: Grid) -> tuple[list[PoolInfo], RealNodes]:
    """Each point's pool, in order of the nodes' names, and the node behind each name."""
    needed = max(map(least_clients, job.studies))
    timeout = job.options.patience or 0
    # A ledger goes on with the nodes that it started with, and with no others.
    ledger = Ledger.find(job.out)
    known = (ledger.manifest.points[0].facts.pool if ledger else None) or []
    try:
        nodes = wait_for_nodes(grid, max(needed, job.options.nodes or 0, len(known)), timeout)
    except RunError:
        if not known:
            raise
        nodes = sorted(grid.get_node_ids())  # asking those who are here tells who is not
    queries = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
    own: dict[str, list[PoolInfo]] = {}
    ids: dict[str, int] = {}
    for reply in exchange(grid, queries, "node {}".format, timeout):
        points = json.loads(str(reply.content.config_records["census"]["points"]))
        pools = [_census(keys) for keys in points]
        (name,) = pools[0].names
        if name in own:
            raise RunError(
                f"""two nodes are called {name}: add name="..." to their --node-config"""
            )
        own[name], ids[name] = pools, reply.metadata.src_node_id
    if absent := [name for name in known if name not in own]:
        raise RunError(
            f"the ledger was started with nodes that have not joined: {', '.join(absent)}"
        )
    pools = [
        _pool(study, [own[name][point] for name in known or sorted(own)])
        for point, study in enumerate(job.studies)
    ]
    return pools, RealNodes(ids)


def _census(keys: dict[str, Any]) -> PoolInfo:
    def frozen(table: dict[str, Any]) -> dict[str, Any]:
        return {key: tuple(v) if isinstance(v, list) else v for key, v in table.items()}

    return PoolInfo(**{**frozen(keys), "schema": Schema(**frozen(keys["schema"]))})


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
    )
