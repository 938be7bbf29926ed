"""What runs a group of tasks."""

from fedcmi_flwr.clients.trainers.batched import BatchedTrainer
from fedcmi_flwr.clients.trainers.group import Trainer
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer

TRAINERS: tuple[type[Trainer], ...] = (BatchedTrainer, SequentialTrainer)  # the fastest first
