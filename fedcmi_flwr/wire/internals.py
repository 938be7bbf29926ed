"""Every use of Flower's and Ray's internals, for which fedcmi is pinned to one Flower release."""

import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from uuid import uuid4

from flwr.app import Context, Message
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

FIRST_NODE = 2  # Flower keeps 0 and 1 for itself
_PUSHED, _REPLIED, _SEATING = threading.Event(), threading.Event(), threading.Lock()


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


def wake_on_messages(grid: Grid) -> None:
    """The simulation hands out messages, and its grid looks for replies, ten times a second."""
    state: Any = vars(grid)["state"]
    push, pull, store = grid.push_messages, grid.pull_messages, state.store_message_res

    def push_and_wake(messages: Iterable[Message]) -> Iterable[str]:
        ids = push(messages)
        _PUSHED.set()
        return ids

    def store_and_wake(message: Message) -> Any:
        stored = store(message)
        _REPLIED.set()
        return stored

    def pull_when_woken(ids: Iterable[str]) -> Iterable[Message]:
        _REPLIED.wait(0.1)
        _REPLIED.clear()
        return pull(ids)

    state.store_message_res = store_and_wake
    vars(grid).update(push_messages=push_and_wake, pull_messages=pull_when_woken, pull_interval=0)


def tune_simulation() -> None:
    """Flower loads the ClientApp, which calls this, just before it starts what is changed here."""
    simulation: Any = sys.modules.get("flwr.server.superlink.fleet.vce.vce_api")
    if simulation is None:
        return
    from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend

    # Each actor is fed by a thread, and Flower's pool of them has four more than this machine has
    # cores, so most of a cluster would stand idle. A pool starts only the threads that it needs.
    simulation.ThreadPoolExecutor = partial(ThreadPoolExecutor, max_workers=2**16)
    simulation.add_messages_to_queue = _hand_out
    RayBackend.process_message = _on_own_actor  # type: ignore[method-assign]


def start_ray_lightly(prepare: Callable[[], object]) -> None:
    """Have a simulation's own Ray start no process that a study has no use for.

    Args:
        prepare: What each actor does first, while the ServerApp is still starting.
    """
    import ray
    from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
    from ray._private.node import Node

    def start(_: Any, config: Any) -> None:
        # Flower adds a runtime environment, for which the workers that Ray has ready are no use.
        # The store may hold records. If it fills, Ray then uses only files that have no name.
        settings: dict[str, Any] = {"automatic_object_spilling_enabled": False}
        settings["worker_niceness"] = 0  # or training would give way to every other program
        ray.init(**config["init_args"], include_dashboard=False, _system_config=settings)

    changed: dict[tuple[type, str], Callable[..., Any]] = {
        (RayBackend, "init_ray"): start,
        (RayBackend, "_validate_actor_arguments"): lambda _, config: {"on_actor_init_fn": prepare},
        # The autoscaler, and the dashboard's server, which starts even without a dashboard.
        # It is that server which asks the clouds' metadata addresses where it runs.
        (Node, "start_monitor"): lambda _: None,
        (Node, "start_api_server"): lambda _, **options: None,
    }
    for (kind, name), method in changed.items():
        setattr(kind, name, method)


def _hand_out(state: Any, queue: Any, nodes: Iterable[int], stop: threading.Event) -> None:
    while not stop.is_set():
        _PUSHED.wait(0.1)
        _PUSHED.clear()
        for node in nodes:
            for message in state.get_message_ins(node_id=node, limit=1):
                queue.put(message)


def _on_own_actor(self: Any, message: Message, context: Context) -> tuple[Message, Context]:
    """Flower takes any idle actor, so each would come to cache every node's inputs and models."""
    import ray

    with _SEATING:
        places = vars(self).setdefault("places", {})
        place = places.setdefault(message.metadata.dst_node_id, len(places))
    actor = self.pool.pool[place % len(self.pool.pool)]
    partition = str(context.node_config["partition-id"])
    _, reply, context = ray.get(actor.run.remote(self.app_fn, message, partition, context))
    return reply, context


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
