"""What runs a group of tasks."""

from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.group import Trainer
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer
from fedcmi_flwr.clients.trainers.vectorized import PaddedTrainer, VectorizedTrainer

# By name, the fastest first. One that pads is only for clients of uneven size.
TRAINERS: dict[str, type[Trainer]] = {
    kind.name: kind
    for kind in (PaddedTrainer, BatchedTrainer, VectorizedTrainer, SequentialTrainer)
}
