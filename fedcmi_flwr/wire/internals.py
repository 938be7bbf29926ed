"""Every use of Flower's internals. They are why fedcmi is pinned to one Flower release."""

import logging
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

from flwr.app import Message
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

FIRST_NODE = 2  # Flower keeps 0 and 1 for itself


class StandInGrid(Grid):
    """A grid that is only a list of nodes."""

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


def stamp(message: Message) -> None:
    """Give a message its id, as Flower's own grids do when they send it."""
    vars(message.metadata)["_message_id"] = uuid4().hex


def poll_often(grid: Grid) -> None:
    """By default the simulation's grid looks for replies only ten times a second."""
    vars(grid)["pull_interval"] = 0.005


def feed_every_actor() -> None:
    """Widen the pool of threads that feed Ray's actors, or most of a cluster would stand idle.

    It has four more than this machine has cores. Flower loads the ClientApp just before it makes
    that pool, which starts only the threads that it needs.
    """
    if simulation := sys.modules.get("flwr.server.superlink.fleet.vce.vce_api"):
        vars(simulation)["ThreadPoolExecutor"] = partial(ThreadPoolExecutor, max_workers=2**16)


def check_connection(name: str) -> str | None:
    """What is wrong with a connection of the user's Flower config."""
    from click import ClickException
    from flwr.cli.flower_config import read_superlink_connection

    try:
        read_superlink_connection(name)
    except ClickException as error:
        return error.message
    return None


def cause(reason: str | None) -> str:
    """Flower and Ray wrap an error in its tracebacks; the last message in them is the cause."""
    text = (reason or "no reason was given").rpartition("Message: ")[2]
    return text.partition(":<'")[2].removesuffix("'>").strip() or text.removesuffix("'>").strip()


@contextmanager
def flower_logging_to(file: Path) -> Iterator[None]:
    """Flower's strategies log two lines for every run in every round."""
    logger, handler = logging.getLogger("flwr"), logging.FileHandler(file, "a", "utf-8", delay=True)
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before
        handler.close()
