"""How many processes a study is worth. It follows from the plan, never from a timing."""

import torch

from fedcmi_flwr.engines.flower_run import MOST_NODES
from fedcmi_flwr.engines.forks import can_fork
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.strategies.stack import PointPlan

# Work is counted in records x weights.
WORK_OF_A_STEP = 2 * 10**6  # Python's part
LITTLE_WORK = 5 * 10**9  # a study with less ends before a second actor has imported torch
WORK_OF_A_FORK = 10**8  # in a round. With less, its message costs more than it saves
FORK_BYTES = 2**28  # beside its model and data


def is_small(plan: Plan) -> bool:
    return sum(own.study.train.rounds * _work_of_a_round(own) for own in plan.points) < LITTLE_WORK


def local_processes(plan: Plan) -> int:
    """At most one for each of torch's threads, so that OMP_NUM_THREADS=1 means one core."""
    options = plan.job.options
    if not can_fork():
        return 1
    wanted = options.nodes or sum(map(_work_of_a_round, plan.points)) // WORK_OF_A_FORK
    # Weights as built and as trained, their gradients, an optimizer's two copies and the change.
    held = max(
        sum(own.held.values()) + 24 * own.layout.size("shared", "personal") for own in plan.points
    )
    fitting = int(options.memory * 2**30 / (held + FORK_BYTES))
    return max(1, min(wanted, fitting, torch.get_num_threads(), MOST_NODES))


def _work_of_a_round(point: PointPlan) -> int:
    train, seats = point.study.train, design_of(point.study).assign(point.pool, 0)
    sizes = seats.trained[seats.takes_part]
    records, weights = int(sizes.sum()), point.layout.size("shared", "personal", "frozen")
    steps = len(sizes) if train.batch_size == "full" else records // train.batch_size
    return point.runs * train.epochs * (records * weights + steps * WORK_OF_A_STEP)
