"""The centralized baseline, `train.centralized`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.strategies.fedavg import FedAvg
from fedcmi_flwr.strategies.interface import State, Task


class Centralized(FedAvg):
    """The participants' training records are pooled, and trained on as one client's."""

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        return [Task(clients, state.weights, pooled=True)]

    def shares(self) -> NDArray[np.float64]:
        return np.ones(len(self.assignment))  # the one client that replies stands for all
