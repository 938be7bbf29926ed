"""The engine without Ray: the same server and clients, joined by function calls."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from flwr.app import Message

from fedcmi_flwr.clients.hosting import answer
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.forks import Forks, can_fork
from fedcmi_flwr.engines.serving import serve
from fedcmi_flwr.engines.simulation import MOST_NODES
from fedcmi_flwr.errors import InputError, RunError, blaming
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.planning.plan import ModelPlan
from fedcmi_flwr.running.recipe import RunId
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.strategies.rounds import Connection
from fedcmi_flwr.wire.events import Listener
from fedcmi_flwr.wire.internals import FIRST_NODE, StandInGrid, flower_logging_to, stamp
from fedcmi_flwr.wire.requests import Reply, Request

WORK_OF_A_FORK = 10**8  # in a round. With less, its message costs more than it saves
FORK_BYTES = 2**28  # beside its model and data


class LocalGrid(StandInGrid):
    """A grid whose nodes are all one `Node`, in this process and in any forks of it."""

    def __init__(self, node: Node, nodes: int = 1) -> None:
        super().__init__(list(range(FIRST_NODE, FIRST_NODE + nodes)))
        self._node = node
        self.forks = Forks(self._deliver)
        self.connection = Connection(self, SimulatedNodes(list(self.get_node_ids())))
        if node.device.type != "cpu":
            self.connection = replace(self.connection, device=node.device, ask=self._ask)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        sent = list(messages)
        for message in sent:
            stamp(message)
        return self.forks.deliver(sent)

    def _deliver(self, message: Message) -> Message:
        with _blaming_client():
            return answer(self._node, message)

    def _ask(self, stack: list[RunId], requests: list[Request], training: bool) -> list[Reply]:
        with _blaming_client(), blaming("", RunError):
            self._node.enter(stack)
            return self._node.reply(requests, training=training)


@contextmanager
def _blaming_client() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        raise RunError(f"a client failed: {error}") from error


def train(plan: ModelPlan, catalog: Catalog, listener: Listener) -> None:
    """Complete the plan's ledger in this process."""
    processes = count_processes(plan)
    grid = LocalGrid(Node(plan.job, catalog, processes), plan.job.options.nodes or processes)
    # The forks come first, so that they do not inherit the ledger's lock.
    with flower_logging_to(Path(plan.job.out, LOG)), grid.forks.running(processes - 1):
        serve(plan, grid.connection, listener)


def count_processes(plan: ModelPlan) -> int:
    """Choose from the plan, never from a timing, at most one for each of torch's threads."""
    if not can_fork():
        return 1
    options, rounds = plan.job.options, [study.train.rounds for study in plan.job.studies]
    work = sum(total // count for total, count in zip(plan.total_work, rounds, strict=True))
    # Weights as built and as trained, their gradients, an optimizer's two copies and the change.
    held = max(
        sum(point.held.values()) + 24 * point.layout.size("shared", "personal")
        for point in plan.points
    )
    fitting = options.memory * 2**30 / (held + FORK_BYTES)
    wanted = options.nodes or work / WORK_OF_A_FORK
    return max(1, int(min(wanted, fitting, torch.get_num_threads(), MOST_NODES)))
