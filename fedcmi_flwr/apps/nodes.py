"""The ClientApp on every node of the federation, whether or not the server can see that node."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.common import Code

from fedcmi_flwr.apps.host import Stop, format_traceback
from fedcmi_flwr.apps.loading import Load, LoadedApp
from fedcmi_flwr.apps.randomness import Stream
from fedcmi_flwr.helpers.global_state import reseed
from fedcmi_flwr.wire.internals import FIRST_NODE, stamp

RUN_ID = 1
COUNT_NAMES = ("num-examples", "num_examples")
OnLoad = Callable[[Load], Any]


@dataclass(frozen=True)
class Evaluation:
    """The numbers in a client's reply."""

    metrics: dict[str, float]
    count: float | None  # its `num-examples`


class Nodes:
    """Clients are numbered by their `partition-id`."""

    def __init__(self, loaded: LoadedApp) -> None:
        self.loaded = loaded
        self.contexts: dict[int, Context] = {}
        self.on_load: dict[int, OnLoad] = {}  # by client, for the messages of the app's server
        # In Flower, clients and server are processes apart, and cannot seed one another.
        self._stream = Stream()

    def deliver(self, message: Message) -> Message:
        """Answer a message of the app's server."""
        client = message.metadata.dst_node_id - FIRST_NODE
        with self._stream.drawing():
            return self._call(message, self._context(client), self.on_load.get(client))

    def evaluate(
        self, message: Message, client: int, seed: int, on_load: OnLoad | None = None
    ) -> Evaluation:
        """Have a client answer any node's evaluate message, and keep its state as it was."""
        message = readdress(message, client)
        with Stream().drawing():
            reseed(seed)
            reply = self._call(message, copy.deepcopy(self._context(client)), on_load)
        if reply.has_error():
            raise Stop(f"client {client} did not evaluate: {reply.error.reason}")
        status = reply.content.config_records.get("evaluateres.status")
        if status and status["code"] != Code.OK.value:  # such a legacy reply has a loss of 0
            raise Stop(f"client {client} did not evaluate: {status['message']!s}")
        return read_reply(reply.content)

    def _context(self, client: int) -> Context:
        if client not in self.contexts:
            app = self.loaded.app
            place: dict[str, Any] = {"partition-id": client, "num-partitions": app.partitions}
            node = FIRST_NODE + client
            self.contexts[client] = Context(RUN_ID, node, place, RecordDict(), dict(app.config))
        return self.contexts[client]

    def _call(self, message: Message, context: Context, on_load: OnLoad | None) -> Message:
        self.loaded.on_load = on_load
        try:
            # Copies, as if they had travelled. Arrays hold bytes, which the copies share.
            return copy.deepcopy(self.loaded.client_app(copy.deepcopy(message), context))
        except (Exception, SystemExit) as error:
            raise Stop(
                f"client {context.node_id - FIRST_NODE} of {self.loaded.app.partitions} "
                f"(app.partitions) failed on a `{message.metadata.message_type}` message.\n"
                f"{format_traceback(error)}"
            ) from error
        finally:
            self.loaded.on_load = None


def readdress(message: Message, client: int) -> Message:
    """Return the same message for another client."""
    kind, group = message.metadata.message_type, message.metadata.group_id
    readdressed = Message(message.content, FIRST_NODE + client, kind, group_id=group)
    stamp(readdressed)
    return readdressed


def read_reply(content: RecordDict) -> Evaluation:
    """Collect the single numbers of a reply. A legacy client's first value is its `loss`."""
    records: list[Any] = list(content.metric_records.values())
    if legacy := content.config_records.get("evaluateres.metrics"):
        records.append(legacy)
    numbers: dict[str, float] = {}
    for record in records:
        for name, value in record.items():
            if isinstance(value, int | float) and not isinstance(value, bool):
                numbers.setdefault(name, float(value))
    counts = [numbers.pop(name) for name in COUNT_NAMES if name in numbers]
    return Evaluation(numbers, counts[0] if counts else None)
