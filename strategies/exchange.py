"""Sending messages until every node has answered, and checking what they say."""

from collections.abc import Callable, Iterable

import numpy as np
from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedcmi_flwr.errors import NodeLostError, RunError
from fedcmi_flwr.strategies.state import RunState
from fedcmi_flwr.wire.requests import Reply, Request

ATTEMPTS = 3


def exchange(
    grid: Grid, messages: Iterable[Message], name: Callable[[int], str], timeout: float | None
) -> list[Message]:
    """One good reply to each message, or an error that names the node.

    Going on without a client would change V, and with it everything that is being measured.
    """
    waiting = {message.metadata.dst_node_id: message for message in messages}
    replies: list[Message] = []
    for attempts_left in reversed(range(ATTEMPTS)):
        if not waiting:
            break
        sent = list(waiting.values())
        received = list(grid.send_and_receive(sent, timeout=timeout))
        # Flower answers for a node that is gone, so the sender does not tell whose reply it is.
        nodes = {message.metadata.message_id: node for node, message in waiting.items()}
        by_node = {nodes[reply.metadata.reply_to_message_id]: reply for reply in received}
        for node, message in list(waiting.items()):
            reply = by_node.get(node)
            if reply is None:
                raise RunError(f"{name(node)} did not answer within {timeout:g} s (--timeout)")
            if not reply.has_error():
                replies.append(reply)
                del waiting[node]
            elif reply.error.code == ErrorCode.CLIENT_APP_RAISED_EXCEPTION:
                raise RunError(f"{name(node)} failed: {_cause(reply.error.reason)}")
            elif attempts_left and reply.error.code != ErrorCode.NODE_UNAVAILABLE:
                waiting[node] = Message(message.content, node, message.metadata.message_type)
            else:
                raise NodeLostError(f"{name(node)} was lost: {_cause(reply.error.reason)}")
    return replies


def check_answer(member: RunState, order: Request, answer: Reply, *, training: bool) -> None:
    """Raise ValueError unless this is an answer that an honest client could give."""
    ranges = member.pool_info.schema.losses
    if training:
        rows = len(order.seats) if order.reduce == "each" else 1
        shapes = {"update": (rows, order.weights.size), "loss": (len(order.seats),)}
    else:
        records = int(member.roster.sizes[order.seats].sum())
        shapes = dict.fromkeys(("record", *ranges), (records,))
    for name, shape in {"finite": (), **shapes}.items():
        if name not in answer:
            raise ValueError(f"no {name}")
        values = answer[name]
        if values.shape != shape or values.dtype.kind not in "biuf":
            raise ValueError(f"{name} of shape {values.shape}, not {shape}")
        if not np.isfinite(values).all():
            raise ValueError(f"NaN or infinity in {name}")
        low, high = ranges.get(name, (None, None))
        if (low is not None and values.min() < low) or (high is not None and values.max() > high):
            raise ValueError(f"{name} out of range, from {values.min():g} to {values.max():g}")


def _cause(reason: str | None) -> str:
    """Flower and Ray wrap an error in its tracebacks; the last message in them is the cause."""
    text = (reason or "no reason was given").rpartition("Message: ")[2]
    return text.partition(":<'")[2].removesuffix("'>").strip() or text.removesuffix("'>").strip()
