"""Finds the half of its data that an app tests on, and refuses an app that also trains on it."""

import math
import pickle
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from fedcmi_flwr.apps.federation import Federation
from fedcmi_flwr.apps.halves import Halves, Layout
from fedcmi_flwr.apps.host import Stop
from fedcmi_flwr.apps.nodes import readdress
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.apps.records import record_digests
from fedcmi_flwr.apps.trial import OutOfReach, Spy, Trial, digest_of

NAME_THE_FUNCTION = "Set app.data to a function that returns a client's (train, test)."


@dataclass(frozen=True)
class SplitCheck:
    """A client's test half, to compare in a process with another seed, where no cache holds it."""

    app: App
    client: int
    message: bytes  # which makes that client load its data
    test_digest: str

    def __call__(self) -> None:
        nodes, spy = Federation(self.app, 1, [self.client]).nodes, Spy()
        nodes.on_load[self.client] = spy
        nodes.deliver(pickle.loads(self.message))
        if spy.test_digests != [self.test_digest]:
            raise _unseeded_split(f"`{nodes.loaded.data_name}`")


@dataclass(frozen=True)
class Census:
    """What going through every client's records has shown."""

    sizes: list[tuple[int, int]]  # of each client's halves
    digest: str
    is_augmented: bool  # whether training records are transformed at random, also for testing
    has_one_test_set: bool
    split_check: SplitCheck


def find_layout(trial: Trial) -> Layout:
    """Return where the data function has the training half, and the half that is tested on."""
    if not trial.nodes.loaded.data_function:
        raise OutOfReach(f"the app has no function `load_data`. {NAME_THE_FUNCTION}")
    trial.evaluate(trial.first_client, spy=(spy := Spy()))
    if len(spy.test_digests) != 1 or not trial.first_load.test_digests:
        raise OutOfReach(
            f"the app does not call {trial.function} once for each message. {NAME_THE_FUNCTION}"
        )
    if not spy.layouts or spy.layouts != trial.first_load.layouts:
        raise OutOfReach(
            f"{trial.function} does not return a training and a test half as arrays, data frames, "
            f"datasets or plain loaders. {NAME_THE_FUNCTION}"
        )
    if spy.test_digests != trial.first_load.test_digests:
        raise _unseeded_split(trial.function)

    steady = set(trial.metrics) - set(trial.changed_by_repeating(seed=0))  # so, no timings
    for layout in spy.layouts:
        if steady.intersection(trial.changed_by_halves(layout, _training_half_twice)):
            return layout
    halves = Halves(spy.returned, spy.layouts[0])
    if sorted(record_digests(halves.train)) == sorted(record_digests(halves.test)):
        raise _tests_on_training(trial, "its two halves are the same")
    if steady.intersection(trial.changed_by_halves(spy.layouts[0], _test_half_twice)):
        raise _tests_on_training(trial, "it evaluates the first half, which is the training half")
    raise OutOfReach(
        f"the app's metrics do not depend on what {trial.function} returns. {NAME_THE_FUNCTION}"
    )


def take_census(trial: Trial, layout: Layout) -> Census:
    """Hash every record, and refuse an app whose test records are among its training records."""
    trains, tests, is_augmented = [], [], False
    for client in trial.clients:
        trial.evaluate(client, spy=(spy := Spy()))
        if layout not in spy.layouts:
            raise OutOfReach(f"{trial.function} gives client {client} no training or test records.")
        halves = Halves(spy.returned, layout)
        trains.append(record_digests(halves.training_as_test(np.arange(halves.train_size))))
        tests.append(sorted(record_digests(halves.test)))
        is_augmented |= _is_augmented(halves)
    if all(train == trains[0] for train in trains):
        raise OutOfReach(f"{trial.function} returns the same to every client. {NAME_THE_FUNCTION}")
    pooled = [[*chain(*trains)]], [[*chain(*tests)]]
    if shared := _count_leaked(trains, tests) or _count_leaked(*pooled):
        raise _tests_on_training(trial, f"{shared:,} test records are also training records")
    message = pickle.dumps(readdress(trial.model.message_for(client), client))
    return Census(
        sizes=[(len(train), len(test)) for train, test in zip(trains, tests, strict=True)],
        digest=digest_of(tests if is_augmented else trains + tests),
        is_augmented=is_augmented,
        has_one_test_set=all(test == tests[0] for test in tests),
        split_check=SplitCheck(trial.nodes.loaded.app, client, message, spy.test_digests[0]),
    )


def _count_leaked(trains: list[list[bytes]], tests: list[list[bytes]]) -> int:
    """Count the test records that their training half has too, or return 0 if chance explains it.

    Data may repeat by itself. How often shows in the repeats within the training half.
    """
    shared, expected = 0, 0.0
    for train, test in zip(trains, tests, strict=True):
        counts = Counter(train)
        shared += sum(digest in counts for digest in test)
        expected += len(test) * sum(counts[digest] > 1 for digest in train) / len(train)
    return shared if shared > expected + 5 * math.sqrt(expected + 1) else 0


def check_own_tests(trial: Trial, census: Census | None) -> None:
    """Refuse an app whose clients all test on the same records, where `unseen` is just `val`."""
    first, *others = (reply.metrics for reply in trial.replies.values())
    if census.has_one_test_set if census else all(metrics == first for metrics in others):
        remedy = ", or set population.samples, which uses the training halves" if census else ""
        raise Stop(
            "every client of the app evaluates to the same values, as on one shared test set, so "
            f"a participation gap could not show. Have each test on records of its own{remedy}."
        )


def _is_augmented(halves: Halves) -> bool:
    some = halves.training_as_test(np.arange(min(halves.train_size, 4)))
    return len({digest_of([record_digests(some, seed)]) for seed in range(16)}) > 1


def _training_half_twice(halves: Halves) -> tuple[Any, Any]:
    return halves.train, halves.training_as_test(np.arange(halves.train_size))


def _test_half_twice(halves: Halves) -> tuple[Any, Any]:
    return halves.testing(np.arange(halves.test_size)), halves.test


def _unseeded_split(function: str) -> Stop:
    return Stop(
        f"{function} gives a client other test records each time, so the app comes to test on "
        "records that it has trained on. Give its split a fixed seed."
    )


def _tests_on_training(trial: Trial, evidence: str) -> Stop:
    return Stop(
        f"the app tests on records from {trial.function} that it trains on: {evidence}. Its "
        "metrics then say nothing of new records. Hold some of each client's records out."
    )
