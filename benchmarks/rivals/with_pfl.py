"""pfl-research's FederatedAveraging on its simulated backend."""

import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from benchmarks.rivals.task import Task


def train(task: Task) -> None:
    settings = task.settings
    full = settings["batch_size"] == "full"

    def client_data(client: int) -> Dataset:
        # pfl takes batches in order, so shuffled epochs are laid end to end.
        rows = slice(None) if full else task.order[client][len(task.stamps)]
        return Dataset((task.x[client][rows], task.y[client][rows]), user_id=str(client))

    class Stamp(TrainingProcessCallback):
        def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
            task.end_round()
            return False, Metrics()

    network: Any = task.model
    network.loss = lambda x, y: torch.nn.functional.cross_entropy(network(x), y)
    network.metrics = lambda x, y: {"records": Weighted(len(y), 1)}
    clients = FederatedDataset(
        client_data, get_user_sampler("minimize_reuse", [*range(task.clients)])
    )
    weighting = [WeightByDatapoints()] if len(set(task.sizes)) > 1 else []
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=settings["rounds"],
            evaluation_frequency=10**6,
            train_cohort_size=task.clients,
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(training_data=clients, val_data=None, postprocessors=weighting),
        model=PyTorchModel(network, task.optimizer, torch.optim.SGD(network.parameters(), lr=1.0)),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=settings["epochs"] if full else 1,
            local_learning_rate=settings["lr"],
            local_batch_size=None if full else settings["batch_size"],
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Stamp()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    for task in map(Task, sys.argv[1:]):
        train(task)
        task.finish("pfl")
