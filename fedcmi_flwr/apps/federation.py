"""Runs an app's ServerApp on a grid that shows it only the participants.

Nodes are hidden, and no message is filtered. So the app's sampling, secure aggregation and early
stopping work as they would in a federation of those clients alone.
"""

import copy
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedcmi_flwr.apps import flower_hooks
from fedcmi_flwr.apps.host import Stop
from fedcmi_flwr.apps.loading import LoadedApp
from fedcmi_flwr.apps.nodes import RUN_ID, Nodes, read_reply
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.wire.internals import FIRST_NODE, stamp

MOST_POLLS = 1000  # of the nodes, beyond a few for each, before the server must send something


class Model:
    """The model that a round made, in the messages that would have the clients evaluate it."""

    def __init__(self, round_: int, messages: Sequence[Message]) -> None:
        self.round = round_
        self._messages = {
            message.metadata.dst_node_id - FIRST_NODE: message
            for message in copy.deepcopy(messages)
        }
        self._first = next(iter(self._messages.values()))
        if any(_arrays(message) != _arrays(messages[0]) for message in messages):
            raise Stop(
                "the app's server sends each client a model of its own to evaluate, so there is "
                "none for a client that took no part"
            )

    def message_for(self, client: int) -> Message:
        return self._messages.get(client, self._first)


def _arrays(message: Message) -> list[bytes]:
    records = message.content.array_records.values()
    return [array.data for record in records for array in record.values()]


class Federation(Grid):
    """One training of an app. It changes Flower's classes, so a process can have only one."""

    def __init__(self, app: App, seed: int, participants: Sequence[int]) -> None:
        self.planned_rounds: int | None = None  # if the app uses one of Flower's own loops
        # The clients that have trained, each with the `num-examples` that it reported.
        self.trained: dict[int, float | None] = {}
        self._node_ids = [FIRST_NODE + client for client in sorted(participants)]
        self._on_model: Callable[[Model], None] = lambda model: None
        self._model: Model | None = None
        self._exchanges = 0  # of train messages, since that model
        self._replies: dict[str, Message] = {}
        self._polls, self._has_just_polled = 0, False
        self._lock = threading.RLock()
        self._failure: Stop | None = None

        self._sleep = time.sleep
        flower_hooks.install(self)
        self.nodes = Nodes(LoadedApp(app, seed))

    def train(self, on_model: Callable[[Model], None]) -> Model:
        """Run the ServerApp, show `on_model` the model of each round, and return the last."""
        self._on_model = on_model
        config = dict(self.nodes.loaded.app.config)
        context = Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), config)
        self.nodes.loaded.server_app(self, context)
        if self._failure:  # from one of the app's threads, which kept it
            raise self._failure
        if not self.trained:
            raise Stop(
                f"the app's server had no client train. {self._how_many()} If its strategy needs "
                "more, raise those keys."
            )
        if self._model is None or self._exchanges:
            raise Stop(
                "the app never has its clients evaluate the model of its last round. fedcmi needs "
                "that evaluate message, to send it to the clients that took no part."
            )
        return self._model

    # What Flower's hooks report.

    def plan_rounds(self, count: int) -> None:
        self.planned_rounds = self.planned_rounds or count

    def offer_model(self, messages: Sequence[Message], round_: int | None = None) -> None:
        """Take evaluate messages as the latest model, if clients have trained since the last."""
        if messages and self._exchanges:
            previous = self._model.round if self._model else 0
            round_ = max(round_, previous + 1) if round_ else previous + self._exchanges
            self._model, self._exchanges = Model(round_, messages), 0
            self._on_model(self._model)

    def refuse_to_wait(self, wanted: int | None = None) -> None:
        raise Stop(
            f"the app's server waits for {wanted or 'more'} nodes, which will never come. "
            f"{self._how_many()} Raise those keys, or lower the app's minimum of nodes."
        )

    def sleep(self, seconds: float) -> None:
        """Skip a pause after a look at the nodes, so that a loop that awaits more ends at once."""
        if self._has_just_polled and threading.current_thread() is threading.main_thread():
            self._has_just_polled = False
        else:
            self._sleep(seconds)

    def _how_many(self) -> str:
        return (
            f"It sees {len(self._node_ids)} of the {self.nodes.loaded.app.partitions} nodes, as "
            "the others are held out. That follows from app.partitions and population.clients."
        )

    # Flower's Grid.

    def get_node_ids(self) -> Iterable[int]:
        if threading.current_thread() is threading.main_thread():
            self._polls, self._has_just_polled = self._polls + 1, True
            if self._polls > MOST_POLLS + 10 * len(self._node_ids):
                self.refuse_to_wait()
        return list(self._node_ids)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        messages = list(messages)
        with self._lock:
            self._polls, self._has_just_polled = 0, False
            try:
                self.offer_model(_of_type(messages, MessageType.EVALUATE))
                self._exchanges += bool(_of_type(messages, MessageType.TRAIN))
                return [self._deliver(message) for message in messages]
            except Stop as failure:
                self._failure = failure
                raise

    def _deliver(self, message: Message) -> str:
        node = message.metadata.dst_node_id
        if node not in self._node_ids:
            raise Stop(f"the app's server sent a message to node {node}, which its grid lacks")
        stamp(message)
        reply = self._replies[message.metadata.message_id] = self.nodes.deliver(message)
        stamp(reply)
        if _of_type([message], MessageType.TRAIN) and reply.has_content():
            self.trained[node - FIRST_NODE] = read_reply(reply.content).count
        return message.metadata.message_id

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        wanted = set(message_ids)
        with self._lock:  # in the order of sending, since ids are random and sums depend on order
            return [self._replies.pop(key) for key in list(self._replies) if key in wanted]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @property
    def run(self) -> Run:
        return Run.create_empty(RUN_ID)

    def set_run(self, run: Any) -> None:
        pass


def _of_type(messages: Iterable[Message], category: str) -> list[Message]:
    return [
        message
        for message in messages
        if message.metadata.message_type.partition(".")[0] == category
    ]
