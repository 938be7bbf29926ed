"""Flower's grid of real nodes, made to answer sooner and to say what it is waiting for."""

import time
from collections.abc import Callable, Iterable

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.internals import StandInGrid

POLL_SECONDS = 0.2  # Flower's own `send_and_receive` sleeps for 3
NOTE_SECONDS = 30  # between notes on nodes that are slow
GRACE_SECONDS = 30  # for a node that has dropped out to come back, as after a pause or a restart
GONE = Error(ErrorCode.NODE_UNAVAILABLE, "it has left the federation")


class PatientGrid(StandInGrid):
    """Sends through a SuperLink's grid.

    Args:
        name: Gives what a node is called, from its id.
    """

    def __init__(self, grid: Grid, name: Callable[[int], str], listener: Listener) -> None:
        super().__init__([])
        self._grid, self._name, self._listener = grid, name, listener

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent, start, notes = list(messages), time.monotonic(), 0
        ids = list(self._grid.push_messages(sent))
        if not ids:
            raise RunError(
                "the SuperLink refused the messages as too large (HTTP 413). Let any proxy in "
                "front of it take bodies of 6 MiB."
            )
        # A message for a node that has left gets no id.
        waiting = {key: message for key, message in zip(ids, sent, strict=True) if key}
        replies = [Message(GONE, reply_to=m) for key, m in zip(ids, sent, strict=True) if not key]
        while waiting and (waited := time.monotonic() - start) < (timeout or float("inf")):
            for reply in self._grid.pull_messages(list(waiting)):
                if waiting.pop(reply.metadata.reply_to_message_id, None):
                    replies.append(reply)
            if waiting and waited // NOTE_SECONDS > notes:
                notes = int(waited // NOTE_SECONDS)
                names = ", ".join(self._name(m.metadata.dst_node_id) for m in waiting.values())
                self._listener(Event("note", f"Waiting for {names}, for {waited:.0f} s so far"))
            time.sleep(POLL_SECONDS if waiting else 0)
        if any(map(_is_gone, replies)):
            self._await_return({message.metadata.dst_node_id for message in sent})
        return replies

    def _await_return(self, nodes: set[int]) -> None:
        deadline = time.monotonic() + GRACE_SECONDS
        while nodes - set(self.get_node_ids()) and time.monotonic() < deadline:
            time.sleep(5 * POLL_SECONDS)


def _is_gone(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == GONE.code
