"""The ServerApp's work with real nodes: agree on a schema, train, and gather the sites' sums."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedcmi_flwr.data.pool_info import PoolInfo
from fedcmi_flwr.data.survey import Agreement, Survey, agree, pooled
from fedcmi_flwr.engines.serving import serve, wait_for_nodes
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.digests import text_digest
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.models.records import passes_labels
from fedcmi_flwr.planning.plan import ModelPlan, plan_for_nodes
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.running.resuming import open_ledger
from fedcmi_flwr.sampling.populations import drops_most, least_clients
from fedcmi_flwr.strategies.exchange import exchange
from fedcmi_flwr.strategies.placement import RealNodes
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.messages import unpack_replies
from fedcmi_flwr.wire.terms import (
    Description,
    Introduction,
    PointTerms,
    RunsToTally,
    Terms,
    as_content,
    from_json,
    to_json,
)

PATIENCE = 600.0  # seconds, unless --timeout says otherwise


@dataclass
class Nodes:
    """The nodes of a study, in the order of their names."""

    grid: Grid
    timeout: float
    ids: dict[str, int]  # by name

    def name(self, node: int) -> str:
        names = (f"node {name} ({node})" for name, number in self.ids.items() if number == node)
        return next(names, f"node {node}")

    def ask(self, query: str, contents: Mapping[int, RecordDict]) -> list[RecordDict]:
        """Send each node its query, and return the replies in the same order."""
        messages = [Message(content, node, f"query.{query}") for node, content in contents.items()]
        failure = RunError if query == "tally" else InputError  # the others come before training
        replies = exchange(self.grid, messages, self.name, self.timeout, failure)
        by_node = {reply.metadata.src_node_id: reply.content for reply in replies}
        return [by_node[node] for node in contents]


def train_on_nodes(job: Job, nodes: Nodes, listener: Listener) -> None:
    """Complete a job's ledger. `nodes` is still without ids, and gets those of the pool."""
    plan, terms = settle(job, nodes, listener)
    digests = {name: [p.pool.hashes[n] for p in plan.points] for n, name in enumerate(nodes.ids)}
    config = {"terms": to_json(terms, Terms)}
    serve(
        plan, Connection(nodes.grid, RealNodes(nodes.ids, digests), config, nodes.timeout), listener
    )
    if not terms.wants_records:
        listener(Event("status", "Asking the nodes for their sums"))
        with open_ledger(plan, listener) as ledger:
            ledger.save_site_sums(_tally(ledger, nodes, terms))


def settle(job: Job, nodes: Nodes, listener: Listener) -> tuple[ModelPlan, Terms]:
    """Find the nodes, take from their sums what the study leaves open, and plan."""
    listener(Event("status", "Asking the nodes what they hold"))
    introductions = _introductions(job, nodes)
    by_point = zip(*(introductions[name].surveys for name in nodes.ids), strict=True)
    surveys = [dict(zip(nodes.ids, parts, strict=True)) for parts in by_point]
    terms = Terms([PointTerms(each) for each in map(_agree, job.studies, surveys)])
    question = {node: as_content(terms=to_json(terms, Terms)) for node in nodes.ids.values()}
    replies = (reply["config"]["json"] for reply in nodes.ask("describe", question))
    described = list(zip(*(from_json(text, list[Description]) for text in replies), strict=True))

    pools, points = [], []
    for study, point, survey, parts in zip(
        job.studies, terms.points, surveys, described, strict=True
    ):
        pool = _pool(study, [part.pool for part in parts], list(survey.values()))
        pools.append(replace(pool, scaling="whole-file") if point.agreement.scaling else pool)
        points.append(replace(point, lr=min((p.lr for p in parts if p.lr), default=None)))
    terms = Terms(points, wants_records=all(pool.has_records for pool in pools))
    for line in dict.fromkeys(_summary(point.agreement, nodes) for point in points):
        listener(Event("note", line))
    plan = plan_for_nodes(terms.applied_to(job), pools, listener)
    points = [
        replace(point, digest=entry.digest, grids=dict(planned.grids))
        for point, entry, planned in zip(points, plan.manifest.points, plan.points, strict=True)
    ]
    return plan, replace(terms, points=points)


def _introductions(job: Job, nodes: Nodes) -> dict[str, Introduction]:
    """Wait for the nodes and learn their names. A ledger goes on with its own, and no others."""
    ledger = Ledger.find(job.out)
    known = (ledger.manifest.points[0].facts.pool if ledger else None) or []
    needed = max(*map(least_clients, job.studies), job.options.nodes or 0, len(known))
    try:
        joined = wait_for_nodes(nodes.grid, needed, nodes.timeout)
    except RunError:
        if not known:
            raise
        joined = sorted(nodes.grid.get_node_ids())  # asking those who are here tells who is not
    introductions, ids = {}, {}
    replies = nodes.ask("introduce", {node: as_content() for node in joined})
    for node, reply in zip(joined, replies, strict=True):
        introduction = from_json(reply["config"]["json"], Introduction)
        if (name := introduction.name) in ids:
            raise RunError(f"""two nodes are called {name}: add name="..." to --node-config""")
        introductions[name], ids[name] = introduction, node
    if absent := ", ".join(name for name in known if name not in ids):
        raise RunError(f"the ledger was started with nodes that have not joined: {absent}")
    nodes.ids = {name: ids[name] for name in known or sorted(ids)}
    return introductions


def _agree(study: Study, surveys: Mapping[str, Survey]) -> Agreement:
    agreement = agree(surveys, study.data)
    if (classes := agreement.classes) and passes_labels(study):
        are_numbers = all(name.lstrip("-").replace(".", "").isdigit() for name in classes)
        are_other_numbers = are_numbers and classes != list(map(str, range(len(classes))))
        if are_other_numbers or any(survey.label_dtype for survey in surveys.values()):
            raise InputError(
                "on real nodes, your functions get each label as its class's position, an int64. "
                f"To say that they expect this, set data.classes = {json.dumps(classes)}."
            )
    return agreement


def _summary(agreement: Agreement, nodes: Nodes) -> str:
    lines = [f"The nodes are {', '.join(nodes.ids)}."]
    if agreement.classes:
        lines.append(f"  classes: {', '.join(agreement.classes)}")
    for column in agreement.columns:
        if column.categories is not None:
            lines.append(f"  {column.name}: categories {', '.join(column.categories)}")
    lines += [f"  {name}: mean {m:.4g}, sd {sd:.4g}" for name, (m, sd) in agreement.scaling.items()]
    return "\n".join(lines)


def _pool(study: Study, nodes: list[PoolInfo], surveys: Sequence[Survey]) -> PoolInfo:
    """Join the nodes' descriptions of themselves."""
    schemas = [node.schema for node in nodes]
    usual = max(schemas, key=schemas.count)
    for node in nodes:
        if difference := usual.difference(node.schema):
            raise InputError(f"node {node.names[0]} does not match the others: {difference}")
    joined: dict[str, Any] = {
        name: tuple(item for node in nodes for item in getattr(node, name))
        for name in ("names", "sizes", "minimums", "events", "missing")
    }
    remarks = [
        Remark(code, f"Node {node.names[0]}: {text}")
        for node in nodes
        for code, text in node.warnings
    ]
    labels, has_records = (
        [survey.label_sums for survey in surveys],
        all(n.has_records for n in nodes),
    )
    is_measured = usual.task == "regression" and all(label.count for label in labels)
    hashes = tuple(node.data_hash for node in nodes)
    return replace(
        nodes[0],
        **joined,
        hashes=hashes,
        data_hash=text_digest(
            json.dumps([joined["names"], joined["minimums"], hashes, has_records])
        ),
        sampling="independent" if study.population.independent else "pool",
        warnings=(*remarks, *drops_most(study, joined["sizes"])),
        trivial=(("squared", pooled(labels)[1] ** 2),) if is_measured else (),
        has_records=has_records,
    )


def _tally(ledger: Ledger, nodes: Nodes, terms: Terms) -> dict[str, Any]:
    """Have each node sum up the runs in which it was scored, and join the replies."""
    from fedcmi_flwr.results.site_sums import join_sites  # pandas and scipy are slow to import

    wanted: list[list[RunsToTally]] = [[] for _ in nodes.ids]
    for point, entry in enumerate(ledger.manifest.points):
        scored: list[list[tuple[int, int, bool]]] = [[] for _ in nodes.ids]
        for run in ledger.runs(point):
            if clients := run.clients:  # or else it diverged
                for client, counts in zip(clients.id, clients.records, strict=True):
                    scored[client].append((run.index, run.draw, bool(counts[Role.TRAIN])))
        for requests, its_runs in zip(wanted, scored, strict=True):
            if its_runs:
                requests.append(RunsToTally(point, entry.facts, its_runs))
    contents = {
        node: as_content(terms=to_json(terms, Terms), runs=to_json(requests, list[RunsToTally]))
        for node, requests in zip(nodes.ids.values(), wanted, strict=True)
    }
    sums = [unpack_replies(reply)[0].arrays for reply in nodes.ask("tally", contents)]
    return join_sites(sums)
