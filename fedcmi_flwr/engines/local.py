"""The engine without processes: the same strategy and ClientApp, joined by function calls."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from flwr.app import Context, Message, RecordDict

from fedcmi_flwr.clients.app import Site, make_app
from fedcmi_flwr.engines.driver import train
from fedcmi_flwr.engines.plan import Plan
from fedcmi_flwr.errors import RunError, explain
from fedcmi_flwr.ledger.store import LOG
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.grids import FIRST_NODE, StandInGrid
from fedcmi_flwr.strategies.placement import SimulatedNodes
from fedcmi_flwr.wire.events import Listener


class LocalGrid(StandInGrid):
    def __init__(self, site: Site, nodes: int = 1) -> None:
        super().__init__(list(range(FIRST_NODE, FIRST_NODE + nodes)))
        self._app = make_app(lambda message, context: site)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return [self._deliver(message) for message in messages]

    def _deliver(self, message: Message) -> Message:
        vars(message.metadata)["_message_id"] = uuid4().hex  # as Flower's own grids do
        context = Context(
            message.metadata.run_id, message.metadata.dst_node_id, {}, RecordDict(), {}
        )
        try:
            return self._app(message, context)
        except Exception as error:
            raise RunError(f"a client failed: {explain(error)}") from error


def run_locally(plan: Plan, catalog: Catalog, listener: Listener) -> None:
    grid = LocalGrid(Site(plan.job, catalog), plan.job.options.nodes or 1)
    with flower_logging_to(Path(plan.job.out, LOG)):
        train(plan, grid, SimulatedNodes(list(grid.get_node_ids())), listener)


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
