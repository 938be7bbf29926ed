"""A Flower grid that is only a list of nodes."""

from collections.abc import Iterable
from typing import Any, NoReturn

from flwr.app import Message
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

FIRST_NODE = 2  # Flower keeps 0 and 1 for itself


class StandInGrid(Grid):
    def __init__(self, nodes: list[int]) -> None:
        self._nodes = nodes
        try:
            _ = TaskIdentity.run_id
        except RuntimeError:  # outside a Flower run, no message can be made without these
            TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1

    def get_node_ids(self) -> Iterable[int]:
        return list(self._nodes)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "this grid only lists nodes; return messages from configure_train"
        )

    set_run = create_message = push_messages = pull_messages = _refuse
    run = property(_refuse)
