"""An app after its first round, on which the preflight tries things out."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fedcmi_flwr.apps.federation import Federation, Model
from fedcmi_flwr.apps.halves import Halves, Layout, possible_layouts
from fedcmi_flwr.apps.host import Stop
from fedcmi_flwr.apps.loading import Load
from fedcmi_flwr.apps.nodes import Evaluation
from fedcmi_flwr.apps.randomness import Stream
from fedcmi_flwr.apps.records import record_digests
from fedcmi_flwr.apps.scoring import Choice, evaluate_with
from fedcmi_flwr.helpers.digests import text_digest

TRIED_CLIENTS = 3


class OutOfReach(Exception):
    """Says why the halves of the app's data cannot be used."""


class _Enough(BaseException):
    """Ends the app's training."""


class Spy:
    """Lets the app load its data, and hashes the splits that are not for training."""

    def __init__(self) -> None:
        self.returned: Any = None
        self.layouts: list[Layout] = []
        self.test_digests: list[str] = []  # one for each call

    def __call__(self, load: Load) -> Any:
        self.returned = load()
        with Stream().drawing():
            try:
                self.layouts = possible_layouts(self.returned)
                tests = [Halves(self.returned, layout).test for layout in self.layouts]
                digests = [sorted(record_digests(test)) for test in tests]
            except Exception:  # the app need not be able to give its records one by one
                self.layouts, digests = [], []
        self.test_digests.append(digest_of(digests))
        return self.returned


class Trial:
    """Trains on creation, and has every client evaluate the model."""

    def __init__(self, federation: Federation) -> None:
        self.federation, self.nodes = federation, federation.nodes
        self.function = f"`{self.nodes.loaded.data_name}`"
        self.clients = range(self.nodes.loaded.app.partitions)
        # The first client to load its data for the server, and what it got.
        self.first_client, self.first_load = 0, Spy()
        self.nodes.on_load |= {client: partial(self._load, client) for client in self.clients}

        start = time.perf_counter()
        self.model, self.rounds = self._train()
        trained = time.perf_counter()
        # Those that have trained go first, so that only the others' failure is put down to state.
        order = sorted(self.clients, key=lambda client: client not in federation.trained)
        self.replies = dict(sorted((client, self.evaluate(client)) for client in order))
        self.round_seconds = (trained - start) / self.model.round
        self.evaluation_seconds = (time.perf_counter() - trained) / len(self.clients)

        self.tried = list(dict.fromkeys([self.first_client, *self.clients]))[:TRIED_CLIENTS]
        names = dict.fromkeys(name for reply in self.replies.values() for name in reply.metrics)
        if not names:
            raise Stop("the app's clients reply to an evaluate message with no metric")
        self.metrics = sorted(names, key=lambda name: "loss" not in name.lower())

    def _load(self, client: int, load: Load) -> Any:
        if self.first_load.test_digests:
            return load()
        self.first_client = client
        return self.first_load(load)

    def _train(self) -> tuple[Model, list[int]]:
        """Train until there is a model or, if the number of rounds is unknown, to the end."""
        rounds, latest = list[int](), list[Model]()

        def stop_if_known(model: Model) -> None:
            rounds.append(model.round)
            latest[:] = [model]
            if (planned := self.federation.planned_rounds or 0) > model.round:
                rounds.extend(range(model.round + 1, planned + 1))
                raise _Enough

        with suppress(_Enough):
            self.federation.train(stop_if_known)
        return latest[0], rounds

    def evaluate(self, client: int, seed: int = 0, spy: Spy | None = None) -> Evaluation:
        try:
            return self.nodes.evaluate(self.model.message_for(client), client, seed, spy)
        except Stop as failure:
            if client in self.federation.trained:
                raise
            raise Stop(
                f"{failure}\nThis client has never trained, so its `context.state` is empty. A "
                "participation gap needs every client to be able to evaluate."
            ) from None

    def evaluate_with(self, client: int, layout: Layout, choice: Choice) -> Evaluation:
        try:
            return evaluate_with(self.nodes, self.model, client, 0, layout, choice)
        except Stop as failure:
            raise OutOfReach(
                f"the app fails when {self.function} gives it other records to test on: "
                f"{failure.__cause__!r}."
            ) from None

    def changed_by_halves(self, layout: Layout, choice: Choice) -> list[str]:
        """Return the metrics that take other values when the app is given other halves."""
        replies = {client: self.evaluate_with(client, layout, choice) for client in self.tried}
        return self._changed(replies)

    def changed_by_repeating(self, seed: int) -> list[str]:
        return self._changed({client: self.evaluate(client, seed) for client in self.tried})

    def _changed(self, replies: Mapping[int, Evaluation]) -> list[str]:
        before, after = [self.replies[client] for client in replies], list(replies.values())
        return [
            name for name in self.metrics if not agree(values(before, name), values(after, name))
        ]


def values(replies: Iterable[Evaluation], metric: str) -> list[float]:
    return [reply.metrics.get(metric, np.nan) for reply in replies]


def agree(numbers: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether they are equal but for float32's rounding."""
    return np.allclose(numbers, others, rtol=1e-4, atol=1e-7, equal_nan=True)


def digest_of(groups: Iterable[list[bytes]]) -> str:
    return text_digest("|".join(b"".join(digests).hex() for digests in groups))
