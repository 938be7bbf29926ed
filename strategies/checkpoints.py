"""A stack's states as a checkpoint, whose arrays are named "POINT/RUN/NAME"."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.ledger import Checkpoint, LedgerWriter
from fedcmi_flwr.models.transfers import on_host
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.strategies.interface import State
from fedcmi_flwr.strategies.stack import PointPlan, RunId, StackedRun, stack_bytes, stacks
from fedcmi_flwr.wire.requests import Arrays


def capture(stack: Sequence[StackedRun], states: Sequence[State], round_: int) -> Checkpoint:
    """Return the checkpoint after a round. At round 0 it only says which runs are stacked."""
    arrays: dict[str, Any] = {}
    for run, state in zip(stack, states, strict=True):
        if round_ and not run.done:
            arrays |= prefixed(f"{run.point}/{run.index}/", _to_arrays(state))
    return Checkpoint([(run.point, run.index) for run in stack], round_, arrays)


def restore(stack: Sequence[StackedRun], checkpoint: Checkpoint) -> None:
    """Give a new stack the checkpoint's states. A run that it lacks had already ended."""
    if checkpoint.round == 0:
        return
    by_run = _by_run(checkpoint)
    for run in stack:
        if arrays := by_run[run.point, run.index]:
            run.state = _from_arrays(arrays)
        else:
            run.done = True


def next_checkpoint(
    ledger: LedgerWriter, points: Sequence[PointPlan], waiting: set[RunId], budget: float
) -> Checkpoint | None:
    """Return the checkpoint to go on from, divided if it no longer fits the budget of bytes.

    It stays whole if it can, since that repeats a study to the bit.
    """
    while checkpoint := ledger.checkpoint():
        runs = checkpoint.runs
        is_wanted = all(run in waiting or ledger.run_file(*run).is_file() for run in runs)
        fits = len(runs) == 1 or stack_bytes(points, runs) <= budget / 2
        if fits and is_wanted and waiting.intersection(runs):
            return checkpoint
        by_run, parts = _by_run(checkpoint), []
        for group in stacks(points, [run for run in runs if run in waiting], budget):
            arrays = {f"{p}/{r}/{k}": v for p, r in group for k, v in by_run[p, r].items()}
            if arrays:
                parts.append(Checkpoint(group, checkpoint.round, arrays))
        ledger.replace_checkpoint(parts)
    return None


def _by_run(checkpoint: Checkpoint) -> dict[RunId, dict[str, Any]]:
    by_run: dict[RunId, dict[str, Any]] = defaultdict(dict)
    for key, values in checkpoint.arrays.items():
        point, run, name = key.split("/", 2)
        by_run[int(point), int(run)][name] = values
    return by_run


def _to_arrays(state: State) -> Arrays:
    by_seat = {f"{seat}.{k}": v for seat, kept in state.by_seat.items() for k, v in kept.items()}
    return {
        "weights": on_host(state.weights),
        "untrained": np.array(state.untrained),
        "warnings": np.array(state.warnings, str),
        **prefixed("seat.", by_seat),
        **prefixed("server.", state.server or {}),
        **prefixed("column.", state.columns),
    }


def _from_arrays(arrays: Arrays) -> State:
    by_seat: dict[int, dict[str, Any]] = {}
    for key, values in under("seat.", arrays).items():
        seat, _, name = key.partition(".")
        by_seat.setdefault(int(seat), {})[name] = values
    return State(
        weights=arrays["weights"],
        server=under("server.", arrays),
        warnings=tuple(Remark(*pair) for pair in arrays["warnings"].tolist()),
        by_seat=by_seat,
        columns=under("column.", arrays),
        untrained=float(arrays["untrained"]),
    )
