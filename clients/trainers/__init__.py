"""The trainers, which run a group of tasks. `choice` decides which one a point gets."""

from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.group import Trainer
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer
from fedcmi_flwr.clients.trainers.vectorized import VectorizedTrainer

TRAINERS: dict[str, type[Trainer]] = {
    "batched": BatchedTrainer,
    "vectorized": VectorizedTrainer,
    "sequential": SequentialTrainer,
}
