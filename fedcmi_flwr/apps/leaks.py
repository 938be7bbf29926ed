"""Finds the half of its data that an app tests on, and refuses an app that also trains on it."""

import math
import pickle
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcmi_flwr.apps.federation import Federation
from fedcmi_flwr.apps.halves import Halves, Layout
from fedcmi_flwr.apps.host import Stop
from fedcmi_flwr.apps.nodes import readdress
from fedcmi_flwr.apps.project import App
from fedcmi_flwr.apps.records import record_digests
from fedcmi_flwr.apps.trial import OutOfReach, Spy, Trial, digest_of
from fedcmi_flwr.helpers.digests import text_digest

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
    """Hash every record, and refuse halves that share more of them than chance explains.

    Data may repeat by itself. How often shows in the repeats within the training half.
    """
    sizes, digests, shared, expected = [], [], 0, 0.0
    for client in trial.clients:
        trial.evaluate(client, spy=(spy := Spy()))
        halves = Halves(spy.returned, layout)
        sizes.append((halves.train_size, halves.test_size))
        train = record_digests(halves.training_as_test(np.arange(halves.train_size)))
        counts = Counter(train)
        shared += sum(digest in counts for digest in record_digests(halves.test))
        expected += halves.test_size * sum(counts[d] > 1 for d in train) / max(1, len(train))
        is_augmented = _is_augmented(halves)
        digests += [spy.test_digests[0], "" if is_augmented else digest_of([train])]
    if shared > expected + 5 * math.sqrt(expected + 1):
        raise _tests_on_training(trial, f"{shared:,} records are in both halves")
    message = pickle.dumps(readdress(trial.model.message_for(client), client))
    check = SplitCheck(trial.nodes.loaded.app, client, message, spy.test_digests[0])
    return Census(sizes, text_digest(" ".join(digests)), is_augmented, check)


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
