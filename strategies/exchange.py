"""Sending messages until every node has answered, and checking what they say."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import DEFAULT_TTL, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.strategies.stack import StackedRun
from fedcmi_flwr.wire.internals import cause
from fedcmi_flwr.wire.requests import Reply, Request

ATTEMPTS = 3
# Flower drops a message after 12 hours unless told otherwise. Only --timeout should end a wait.
LIFETIME = 10 * 365 * 86400.0


def exchange(
    grid: Grid,
    messages: Iterable[Message],
    name: Callable[[int], str],
    timeout: float | None,
    failure: type[Exception] = RunError,
) -> list[Message]:
    """Return one good reply to each message, or raise an error that names the node.

    Going on without a client would change V, and with it everything that is being measured. A
    node's own error is raised as `failure`.
    """
    waiting = {message.metadata.dst_node_id: message for message in messages}
    replies: list[Message] = []
    for attempts_left in reversed(range(ATTEMPTS)):
        if not waiting:
            break
        sent = list(waiting.values())
        for message in sent:
            message.metadata.ttl = min((timeout or LIFETIME) + DEFAULT_TTL, LIFETIME)
        received = list(grid.send_and_receive(sent, timeout=timeout))
        # Flower answers for a node that is gone, so the sender does not tell whose reply it is.
        nodes = {message.metadata.message_id: node for node, message in waiting.items()}
        by_node = {nodes[reply.metadata.reply_to_message_id]: reply for reply in received}
        for node, message in list(waiting.items()):
            reply = by_node.get(node)
            if reply is None:
                raise RunError(
                    f"{name(node)} did not answer within {timeout:g} s (--timeout). Its own output "
                    "may say why. Flower starts an app again if it takes over 30 s to start."
                )
            if not reply.has_error():
                replies.append(reply)
                del waiting[node]
            elif reply.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
                raise failure(f"{name(node)} failed: {cause(reply.error.reason)}")
            elif attempts_left and node in grid.get_node_ids():
                waiting[node] = Message(message.content, node, message.metadata.message_type)
            else:
                raise NodeLostError(f"{name(node)} was lost: {cause(reply.error.reason)}")
    return replies


def check_reply(run: StackedRun, request: Request, reply: Reply, *, training: bool) -> None:
    """Raise ValueError unless this is a reply that an honest client could give."""
    plan, assignment = run.plan, run.assignment
    count, shapes = int(assignment.sizes[request.seats].sum()), dict[str, tuple[int, ...]]()
    ranges: dict[str, Sequence[float | None]] = prefixed("loss.", plan.ranges)
    if training:
        rows = len(request.seats) if request.reduce == "each" else 1
        shapes = {"loss": (len(request.seats),)}
        if isinstance(request.weights, np.ndarray):  # or else it is on this process's GPU
            shapes["update"] = rows, request.weights.size
    elif plan.pool.has_records:
        shapes = dict.fromkeys(("record", "chosen", *ranges), (count,))
        if run.study.evaluate.scores:
            scores = count, plan.pool.schema.outputs
            labels = (count,) if plan.pool.schema.classes else scores
            shapes |= {"loss.scores": scores, "loss.labels": labels}
    else:
        for name, ends in plan.ranges.items():
            shapes |= {f"total.{name}": (1, 2), f"fourth.{name}": (1, 2)}
            ranges[f"total.{name}"] = [end and end * count for end in ends]
        shapes |= {f"table.{name}": (1, len(grid), len(grid)) for name, grid in plan.grids.items()}
    for name, shape in shapes.items():
        subject = name.removeprefix("loss.").removeprefix("total.")
        _check(subject, reply.arrays.get(name), shape, *ranges.get(name, ()))
    trained = assignment.trained[request.seats].sum()
    if reply.finite and "chosen" in shapes and reply.arrays["chosen"].sum() != trained:
        raise ValueError(f"other than {trained} selected records")
    if not (training and reply.finite):
        return
    for seat in request.seats:
        arrays = reply.by_seat.get(seat, {})
        if run.study.model.personal:
            _check("personal", arrays.get("personal"), (run.plan.layout.size("personal"),))
        for name, values in under("send.", arrays).items():
            _check(name, values, values.shape)


def _check(
    name: str,
    values: NDArray[Any] | None,
    shape: tuple[int, ...],
    low: float | None = None,
    high: float | None = None,
) -> None:
    if values is None:
        raise ValueError(f"no {name}")
    if values.shape != shape or values.dtype.kind not in "biuf":
        raise ValueError(f"{name} of shape {values.shape}, not {shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"NaN or infinity in {name}")
    if (low is not None and values.min() < low) or (high is not None and values.max() > high):
        raise ValueError(f"{name} out of range, from {values.min():g} to {values.max():g}")
