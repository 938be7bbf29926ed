"""The local-only baseline, `train.alone`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedcmi_flwr.strategies.fedavg import FedAvg
from fedcmi_flwr.strategies.interface import State, Task, Update
from fedcmi_flwr.wire.requests import Vector


class LocalOnly(FedAvg):
    """Each participant trains a model by itself, and is scored on it. Nobody else is scored."""

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        return [Task([client], _weights_of(client, state), reduce="each") for client in clients]

    def aggregate(self, state: State, updates: Sequence[Update]) -> State:
        models = dict(state.server or {})
        for update in updates:
            (client,) = update.clients
            models[str(client)] = _weights_of(client, state) + update.delta
        return replace(state, server=models)

    def configure_evaluate(self, state: State) -> Sequence[Task]:
        return self.configure(state, np.flatnonzero(self.assignment.takes_part).tolist())


def _weights_of(client: int, state: State) -> Vector:
    """Return a client's weights, which are the initial ones until it has trained."""
    return (state.server or {}).get(str(client), state.weights)
