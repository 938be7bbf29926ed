"""Client-level differential privacy, `privacy.level = "client"`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedcmi_flwr.strategies.fedavg import FedAvg
from fedcmi_flwr.strategies.interface import State, Task, Update
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator


@dataclass
class ClientPrivate(FedAvg):
    """Clip each client's update, and add Gaussian noise to their sum (McMahan et al. 2018)."""

    study: Study
    trainable: int  # buffers lie past this in the vector; they get no noise, so they do not move

    def configure(self, state: State, clients: list[int]) -> Sequence[Task]:
        return [Task(clients, state.weights, reduce="each")]

    def aggregate(self, state: State, updates: Sequence[Update]) -> State:
        clip, noise = self.study.privacy.clip, self.study.privacy.noise
        deltas = np.array([update.delta[: self.trainable] for update in updates], np.float64)
        total = (clip / np.maximum(np.linalg.norm(deltas, axis=1), clip)) @ deltas
        rng = generator(self.study.seed, Purpose.NOISE, self.assignment.run, state.round)
        total += rng.normal(scale=noise * clip, size=self.trainable)
        weights = state.weights.copy()
        weights[: self.trainable] += total / len(updates)
        return replace(state, weights=weights)
