"""One run of an app: its training, and its own evaluation of each client in every role."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.apps.federation import Federation, Model
from fedcmi_flwr.apps.halves import Halves, Layout
from fedcmi_flwr.apps.host import Stop
from fedcmi_flwr.apps.loading import Load
from fedcmi_flwr.apps.nodes import Evaluation, Nodes
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.apps.records import Rows
from fedcmi_flwr.study.seeds import Purpose, generator, integer

Choice = Callable[[Halves], tuple[Any, Any]]  # gives the halves that the app is to see
CURVE_RECORDS = 500  # before the last round, a larger training half is scored on a sample


@dataclass(frozen=True)
class Method:
    """How an app is scored, as its preflight has found."""

    metrics: list[str]  # the default first
    layout: Layout | None = None  # without it, only the test half can be scored
    # Whether a metric depends on how many records it is given, as a sum does. A training half is
    # then scored in parts of the test half's size.
    in_parts: bool = False


@dataclass(frozen=True)
class Seat:
    """A client in one run."""

    client: int
    takes_part: bool
    train_size: int
    test_size: int
    # Where the study draws U: the rows of its training half that are scored, and those trained on.
    rows: Rows | None = None
    training_rows: Rows | None = None


@dataclass(frozen=True)
class RunSpec:
    app: App
    source_digest: str
    seed: int
    seats: Sequence[Seat]
    rounds: Sequence[int]
    method: Method


@dataclass(frozen=True)
class Measured:
    # [round, seat, column, metric]. The columns are a seat's `rows`, or else (train, test).
    values: NDArray[np.float64]
    trained: NDArray[np.bool_]  # for each seat, whether the server ever had it train
    last_round: int


def measure_run(spec: RunSpec) -> Measured:
    """Train the app once, and score the models of the chosen rounds."""
    if spec.app.source_digest() != spec.source_digest:
        raise Stop(f"{spec.app.folder} has changed, or is not the same on every host")
    participants = [seat for seat in spec.seats if seat.takes_part]
    federation = Federation(spec.app, spec.seed, [seat.client for seat in participants])
    for seat in participants:
        if (layout := spec.method.layout) and seat.rows is not None:
            choice = partial(_train_on_selected, seat)
            federation.nodes.on_load[seat.client] = partial(_load_with, layout, choice)
    scorer, last = _Scorer(federation.nodes, spec), spec.rounds[-1]
    scores: dict[int, NDArray[np.float64]] = {}

    def score_if_due(model: Model) -> None:
        if model.round in spec.rounds:
            scores[model.round] = scorer.score(model, is_final=model.round == last)

    final = federation.train(score_if_due)
    if final.round != last:  # it stopped early, or went on
        later = [round_ for round_ in spec.rounds if round_ >= min(final.round, last)]
        scores |= dict.fromkeys(later, scorer.score(final, is_final=True))
    missing = np.full_like(scores[last], np.nan)
    return Measured(
        values=np.stack([scores.get(round_, missing) for round_ in spec.rounds]),
        trained=np.array([seat.client in federation.trained for seat in spec.seats]),
        last_round=final.round,
    )


def evaluate_with(
    nodes: Nodes, model: Model, client: int, seed: int, layout: Layout, choice: Choice
) -> Evaluation:
    """Have a client evaluate a model, on other halves than its data function returns."""
    on_load = partial(_load_with, layout, choice)
    return nodes.evaluate(model.message_for(client), client, seed, on_load)


def score_training_rows(rows: Rows, halves: Halves) -> tuple[Any, Any]:
    return halves.train, halves.training_as_test(rows)


def _train_on_selected(seat: Seat, halves: Halves) -> tuple[Any, Any]:
    return halves.training(seat.training_rows), halves.test


def _load_with(layout: Layout, choice: Choice, load: Load) -> Any:
    halves = Halves(load(), layout)
    return halves.returning(*choice(halves))


def evaluate_singly(
    nodes: Nodes, model: Model, seat: Seat, seed: int, layout: Layout
) -> list[Evaluation]:
    """Have a client evaluate each of its seat's records alone. Its data is loaded only once."""
    assert seat.rows is not None
    loaded: list[Halves] = []

    def load_one(row: int, load: Load) -> Any:
        if not loaded:
            loaded.append(Halves(load(), layout))
        halves = loaded[0]
        train = halves.training(seat.training_rows)
        return halves.returning(train, halves.training_as_test(np.array([row])))

    message = model.message_for(seat.client)
    return [
        nodes.evaluate(message, seat.client, (seed + row) % 2**32, partial(load_one, row))
        for row in seat.rows.tolist()
    ]


@dataclass(frozen=True)
class _Scorer:
    nodes: Nodes
    spec: RunSpec

    def score(self, model: Model, is_final: bool) -> NDArray[np.float64]:
        """Return [seat, column, metric]. Columns are a seat's records, or its two halves."""
        return np.array([self._score_seat(model, seat, is_final) for seat in self.spec.seats])

    def _score_seat(self, model: Model, seat: Seat, is_final: bool) -> list[NDArray[np.float64]]:
        layout, client = self.spec.method.layout, seat.client
        seed = integer(self.spec.seed, Purpose.TASK, model.round, client)
        if layout and seat.rows is not None:
            singly = evaluate_singly(self.nodes, model, seat, seed, layout)
            return [self._mean([evaluation]) for evaluation in singly]
        on_test = self.nodes.evaluate(model.message_for(client), client, seed)
        on_train = []
        if layout and seat.takes_part:
            for rows in self._training_parts(seat, is_final):
                choice = partial(score_training_rows, rows)
                on_train.append(evaluate_with(self.nodes, model, client, seed, layout, choice))
        return [self._mean(on_train), self._mean([on_test])]

    def _training_parts(self, seat: Seat, is_final: bool) -> list[Rows]:
        """Keep the training records whole, or deal them into parts of the test half's size."""
        is_sampled = not is_final and seat.train_size > CURVE_RECORDS
        if not (self.spec.method.in_parts or is_sampled):
            return [np.arange(seat.train_size)]
        order = generator(self.spec.seed, Purpose.RECORDS, seat.client).permutation(seat.train_size)
        count = 1 if is_sampled else math.ceil(seat.train_size / seat.test_size)
        return list(np.resize(order, (count, seat.test_size)))

    def _mean(self, evaluations: Sequence[Evaluation]) -> NDArray[np.float64]:
        names = self.spec.method.metrics
        values = [[each.metrics.get(name, np.nan) for name in names] for each in evaluations]
        return np.mean(values, axis=0) if values else np.full(len(names), np.nan)
