"""FedAvg over the clients that V selects. `hook.py` gathers the losses that they all report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.sampling.designs import Assignment
from fedcmi_flwr.strategies.interface import State, Task, Update
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator
from fedcmi_flwr.wire.requests import Vector


def select_clients(study: Study, assignment: Assignment, round_: int) -> list[int]:
    """Return the clients that train in a round: all that V selects, or `train.fraction` of them."""
    participants = np.flatnonzero(assignment.takes_part)
    if study.train.fraction == 1:
        return participants.tolist()
    count = max(1, round(study.train.fraction * len(participants)))
    rng = generator(study.seed, Purpose.FRACTION, assignment.run, round_)
    return sorted(rng.choice(participants, count, replace=False).tolist())


@dataclass
class FedAvg:
    """Average the selected clients' updates, by their numbers of records (McMahan et al. 2017)."""

    assignment: Assignment

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        """Send the selected clients the current weights."""
        return [Task(clients, state.weights)]

    def aggregate(self, state: State, updates: Sequence[Update]) -> State:
        """Move the weights by the mean of the updates."""
        return replace(state, weights=state.weights + weighted_mean(updates))

    def configure_evaluate(self, state: State) -> Sequence[Task]:
        """Score every client, also those that V leaves out, which never train."""
        return [Task(list(range(len(self.assignment))), state.weights)]

    def shares(self) -> NDArray[np.float64]:
        """Return each client's share of the participants' training records."""
        sizes = self.assignment.trained * self.assignment.takes_part
        return sizes / sizes.sum()


def weighted_mean(updates: Sequence[Update]) -> Vector:
    """Return the mean of the updates, weighted by their numbers of examples.

    An update may be the mean of one node's clients. The sum is in float64, so that it does not
    depend on how the clients were shared among nodes.
    """
    total: Any = sum(update.delta * np.float64(update.num_examples) for update in updates)
    total = total.astype(np.float32) if isinstance(total, np.ndarray) else total.float()  # a GPU's
    return total / sum(update.num_examples for update in updates)
