"""A stack: the runs that are trained together, as many as the memory budget allows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcmi_flwr.data.pool_info import PoolInfo
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.digests import tensor_digest
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.models.fingerprint import agree, fingerprint
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.designs import Assignment, Design, design_of
from fedcmi_flwr.strategies import client_state
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.interface import Aggregator, State, Task
from fedcmi_flwr.strategies.registry import make_aggregator
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Arrays, Request, Setup

RunId = tuple[int, int]  # (point, run)

# Past this, an exchange's fixed cost is already negligible, and a larger stack only puts off the
# first finished runs.
LARGEST_STACK = 2**30
MOST_HELD = 2**28  # of tables and frozen weights, beyond those of a stack's first point
LEAST_ADVISED = 0.1  # GiB. A lower memory budget would only slow a study down


@dataclass(frozen=True)
class PointPlan:
    """What the server knows of a point before its first round."""

    study: Study
    pool: PoolInfo
    layout: Layout
    setup: Setup
    frozen: str  # the digest of draw 0's frozen weights
    ranges: Mapping[str, Sequence[float | None]]  # each loss's, that no honest client leaves
    grids: Mapping[str, list[float]]  # of the losses whose tables real nodes send
    guessing: float  # the training loss of a model that knows nothing
    reads: frozenset[str] | None  # the keys of a strategy's config that clients use; None is all
    description: Mapping[str, Any]  # what it takes to use one of its models: see `model_file`
    run_bytes: int  # the memory that one of its runs takes in a stack
    held: Mapping[str, int]  # what a node holds for it, in bytes, by what points may share

    @property
    def runs(self) -> int:
        """The number of its runs. Under a margin, the most that it may train."""
        return design_of(self.study).runs(self.pool)


@dataclass(eq=False)
class StackedRun:
    """A run in training."""

    point: int
    index: int
    plan: PointPlan
    design: Design
    assignment: Assignment
    setup: Setup
    aggregator: Aggregator
    state: State
    done: bool = False  # finished or diverged, and in the ledger

    @property
    def study(self) -> Study:
        return self.plan.study

    def training_requests(self, round_: int) -> list[Request]:
        """Return what the aggregator asks of the clients that V selects."""
        clients = select_clients(self.study, self.assignment, round_)
        tasks = self.aggregator.configure(replace(self.state, round=round_), clients)
        received = prefixed("received.", self.means("send."))
        return [self.request(task, round_, received) for task in tasks]

    def evaluation_requests(self, round_: int) -> list[Request]:
        """Return the requests for the losses of the clients that the aggregator scores."""
        tasks = self.aggregator.configure_evaluate(replace(self.state, round=round_))
        means = prefixed("received.", self.means("send."))
        means |= prefixed("personal", self.means("personal"))
        return [self.request(task, round_, means) for task in tasks]

    def request(self, task: Task, round_: int, means: Arrays | None = None) -> Request:
        """Return a task as it travels, with the means of what the clients have sent."""
        request = to_request(task, self.study, round_, self.setup)
        shared = {**request.shared, **(means or {})}
        return replace(request, point=self.point, run=self.index, shared=shared)

    def means(self, prefix: str) -> Arrays:
        """Return the participants' means of their arrays with that prefix."""
        if not self.state.by_seat:
            return {}
        return client_state.means(self.state.by_seat, self.aggregator.shares(), prefix)


def to_request(task: Task, study: Study, round_: int, setup: Setup) -> Request:
    """Return a task as a request of the first point's first run."""
    config = {"lr": study.train.lr, "server-round": round_, **task.config}
    given = 0, 0, round_, task.clients, setup, {"weights": task.weights}
    return Request(*given, config=config, reduce=task.reduce, pooled=task.pooled)


def stacks(points: Sequence[PointPlan], runs: list[RunId], budget: float) -> Iterator[list[RunId]]:
    """Yield the runs in order, in stacks of about one size that fit half the budget of bytes."""
    limit, total = min(budget / 2, LARGEST_STACK), stack_bytes(points, runs)
    even = total / math.ceil(total / limit) if runs else 0
    stack: list[RunId] = []
    size, held = 0, dict[str, int]()
    for point, run in runs:
        plan = points[point]
        holds_more = plan.held.keys() - held and sum({**held, **plan.held}.values()) > MOST_HELD
        if stack and (size >= even or size + plan.run_bytes > limit or holds_more):
            yield stack
            stack, size, held = [], 0, {}
        stack.append((point, run))
        size, held = size + plan.run_bytes, {**held, **plan.held}
    if stack:
        yield stack


def stack_bytes(points: Sequence[PointPlan], runs: Sequence[RunId]) -> int:
    """Return the memory that the runs take as one stack."""
    return sum(points[point].run_bytes for point, _ in runs)


def less_memory(points: Sequence[PointPlan], runs: Sequence[RunId], memory: float) -> str:
    """Return the advice for a stack that ran out of a budget of `memory` GiB."""
    halved = min(memory / 2, max(stack_bytes(points, runs) / 2**30, LEAST_ADVISED))
    least = 1.05 * max(point.run_bytes for point in points) / 2**30  # above it when rounded
    if least >= memory:
        return "use fewer --nodes, or a machine with more"
    return f"add --memory {max(halved, least):.2g}, which keeps what is done"


def start_stack(
    points: Sequence[PointPlan], runs: Sequence[RunId], code: Mapping[str, Code]
) -> list[StackedRun]:
    """Return the runs as they are before their first round."""
    for point in dict(runs):
        study, schema, setup = points[point].study, points[point].pool.schema, points[point].setup
        if setup.fingerprint:
            now = fingerprint(build_model(study, schema, code), schema)
            if not agree(now, setup.fingerprint):
                raise RunError(
                    f"{study.model.name} no longer builds the model that it started with"
                )
    return [_start(point, run, points[point], code) for point, run in runs]


def _start(point: int, run: int, plan: PointPlan, code: Mapping[str, Code]) -> StackedRun:
    study, layout, setup, design = plan.study, plan.layout, plan.setup, design_of(plan.study)
    assignment, schema = design.assign(plan.pool, run), plan.pool.schema
    model = build_model(study, schema, code, assignment.draw)
    if tensor_digest(layout.tensors(model, "frozen")) != plan.frozen:
        # Random frozen weights need not travel either: a node can build this draw's.
        setup = replace(setup, draw=assignment.draw, fingerprint=fingerprint(model, schema))
    state = State(layout.read(model).cpu().numpy())
    if study.model.personal:
        personal = {"personal": layout.read(model, "personal").cpu().numpy()}
        participants = np.flatnonzero(assignment.takes_part).tolist()
        state = replace(state, by_seat=dict.fromkeys(participants, personal))
    aggregator = make_aggregator(study, assignment, layout.optimized, plan.reads, code)
    return StackedRun(point, run, plan, design, assignment, setup, aggregator, state)
