"""Going on with smaller stacks, when memory has run out or its budget has been lowered."""

from collections.abc import Sequence

from fedcmi_flwr.ledger import Checkpoint
from fedcmi_flwr.strategies.stack import PointPlan, RunId, stack_bytes

SLIGHT = 0.1  # GiB. Advising a lower budget than this would only slow a study down


def divided(checkpoint: Checkpoint, groups: list[list[RunId]]) -> list[Checkpoint]:
    """A checkpoint for each group of its runs. At round 0 there is nothing to keep."""
    parts = [Checkpoint(group, checkpoint.round, {}) for group in groups]
    homes = {f"{point}/{run}": part for part in parts for point, run in part.runs}
    for key, values in checkpoint.arrays.items():
        if home := homes.get("/".join(key.split("/", 2)[:2])):
            home.arrays[key] = values
    return [part for part in parts if part.arrays]


def less_memory(points: Sequence[PointPlan], runs: Sequence[RunId], memory: float) -> str:
    """The advice for a stack that ran out of a budget of `memory` GiB."""
    halved = min(memory / 2, max(stack_bytes(points, runs) / 2**30, SLIGHT))
    least = 1.05 * max(point.run_bytes for point in points) / 2**30  # above it when rounded
    if least >= memory:
        return "use fewer --nodes, or a machine with more"
    return f"add --memory {max(halved, least):.2g}, which keeps what is done"
