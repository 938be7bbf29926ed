"""The runs that advance together: which they are, and how they start and resume."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.digests import tensor_digest
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.ledger import Checkpoint
from fedcmi_flwr.models.fingerprint import agree, fingerprint
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.designs import Assignment, Design, design_of
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.strategies.adapter import StrategyAdapter
from fedcmi_flwr.strategies.aggregators import Aggregator, Alone, Average, ClippedAverage
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.study.code import Code
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Setup

RunId = tuple[int, int]  # (point, run)

# Past this, an exchange's fixed cost is already negligible, and a larger stack only puts off the
# first finished runs.
LARGEST_STACK = 2**30
MOST_HELD = 2**28  # of tables and frozen weights, beyond those of a stack's first point


@dataclass(frozen=True)
class PointPlan:
    """What the server knows of a point before its first round."""

    study: Study
    pool: PoolInfo
    layout: Layout
    setup: Setup
    frozen: str  # the digest of draw 0's frozen weights
    ranges: Mapping[str, Sequence[float | None]]  # each loss's, that no honest client leaves
    guessing: float  # the training loss of a model that knows nothing
    reads: frozenset[str] | None  # the keys of a strategy's config that clients use; None is all
    description: Mapping[str, Any]  # what it takes to use one of its models: see `model_file`
    run_bytes: int  # the memory that one of its runs takes in a stack
    held: Mapping[str, int]  # what a node holds for it, in bytes, by what points may share

    @property
    def runs(self) -> int:
        """Under a margin, the most that it may train."""
        return design_of(self.study).runs(self.pool)


@dataclass(eq=False)
class StackedRun:
    point: int
    index: int
    plan: PointPlan
    design: Design
    assignment: Assignment
    setup: Setup
    aggregator: Aggregator
    state: RunState
    done: bool = False  # finished or diverged, and in the ledger

    @property
    def study(self) -> Study:
        return self.plan.study


def stacks(points: Sequence[PointPlan], runs: list[RunId], budget: float) -> Iterator[list[RunId]]:
    """The runs in order, in stacks of about one size that fit half the memory budget."""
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
    return sum(points[point].run_bytes for point, _ in runs)


def start_stack(
    points: Sequence[PointPlan], runs: Sequence[RunId], code: Mapping[str, Code]
) -> list[StackedRun]:
    """The runs before their first round."""
    for plan in (points[point] for point in dict(runs) if points[point].setup.fingerprint):
        schema = plan.pool.schema
        if not agree(
            fingerprint(build_model(plan.study, schema, code), schema), plan.setup.fingerprint
        ):
            raise RunError(
                f"{plan.study.model.name} no longer builds the model that it started with"
            )
    return [_start(point, run, points[point], code) for point, run in runs]


def _start(point: int, run: int, plan: PointPlan, code: Mapping[str, Code]) -> StackedRun:
    study, layout, setup, design = plan.study, plan.layout, plan.setup, design_of(plan.study)
    seats = design.assign(plan.pool, run)
    model = build_model(study, plan.pool.schema, code, seats.draw)
    if tensor_digest(layout.tensors(model, "frozen")) != plan.frozen:
        # Random frozen weights need not travel either: a node can build this draw's.
        setup = replace(setup, draw=seats.draw, fingerprint=fingerprint(model, plan.pool.schema))
    own = {"personal": layout.read(model, "personal").cpu().numpy()}
    taking_part = np.flatnonzero(seats.takes_part).tolist() if study.model.personal else []
    state = RunState(layout.read(model).cpu().numpy(), dict.fromkeys(taking_part, own))
    aggregator = make_aggregator(study, seats, layout, plan.reads, code)
    return StackedRun(point, run, plan, design, seats, setup, aggregator, state)


def make_aggregator(
    study: Study,
    seats: Assignment,
    layout: Layout,
    reads: frozenset[str] | None,
    code: Mapping[str, Code],
) -> Aggregator:
    if study.strategy.name != "fedavg":
        return StrategyAdapter(study, seats, layout.optimized, reads, code)
    if study.privacy.level == "client":
        return ClippedAverage(study, layout.optimized_size)
    return Alone(seats) if study.train.alone else Average(seats)


def capture(stack: Sequence[StackedRun], states: Sequence[RunState], round_: int) -> Checkpoint:
    """At round 0 it holds no state, and only makes a resumed run use the same stack and tiles."""
    arrays: dict[str, np.ndarray] = {}
    for run, state in zip(stack, states, strict=True):
        if round_ and not run.done:
            arrays |= prefixed(f"{run.point}/{run.index}/", state.to_arrays())
    return Checkpoint([(run.point, run.index) for run in stack], round_, arrays)


def restore(stack: Sequence[StackedRun], checkpoint: Checkpoint) -> None:
    by_run: dict[str, dict[str, np.ndarray]] = {}
    for key, values in checkpoint.arrays.items():
        point, index, name = key.split("/", 2)
        by_run.setdefault(f"{point}/{index}", {})[name] = values
    for run in stack if checkpoint.round else ():
        if not (arrays := by_run.get(f"{run.point}/{run.index}")):
            run.done = True
            continue
        run.state = RunState.from_arrays(arrays)
        run.aggregator.restore(run.state)
