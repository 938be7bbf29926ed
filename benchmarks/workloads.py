"""The workloads, on generated data, and one run of each as files that a rival can read."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import tomli_w
from numpy.typing import NDArray

from fedcmi_flwr.clients.methods.local import epoch
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.local import Local, LocalGrid
from fedcmi_flwr.engines.plan import plan_simulation
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.loop import play_round
from fedcmi_flwr.strategies.selected import SelectedFedAvg
from fedcmi_flwr.strategies.stack import start_stack
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options
from fedcmi_flwr.study.seeds import Purpose, generator


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]
    clients: int
    samples: int
    runs: int
    rounds: int
    hidden: int = 64
    batch_size: int | str = "full"
    epochs: int = 5
    lr: float = 0.01
    memory: float | None = None


MNIST = (1, 28, 28)
WORKLOADS = {
    "digits-mlp": Workload("mlp", (64,), clients=20, samples=20, runs=45, rounds=32),
    "mnist-mlp": Workload("mlp", MNIST, clients=50, samples=50, runs=16, rounds=10, hidden=200),
    "mnist-cnn-n10": Workload("mnist-cnn", MNIST, clients=50, samples=10, runs=2, rounds=4),
    "mnist-cnn-n100": Workload("mnist-cnn", MNIST, clients=10, samples=100, runs=2, rounds=4),
    # At a rate of 0.01, its 40 steps magnify rounding until even two rivals differ by 0.01.
    "cifar-cnn": Workload(
        "cifar-cnn", (3, 32, 32), 4, samples=100, runs=2, rounds=4, batch_size=50, lr=0.001
    ),
}


def write_study(workload: Workload, folder: Path) -> None:
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=4 * workload.clients * workload.samples)
    patterns = rng.integers(128, size=(10, *workload.shape), dtype=np.uint8)
    noise = rng.integers(128, size=(len(y), *workload.shape), dtype=np.uint8)
    np.savez(folder / "data.npz", x=patterns[y] + noise, y=y)
    keys = asdict(workload)
    study = {
        "data": {"source": "data.npz"},
        "population": {
            "partition": "shards",
            "clients": workload.clients,
            "samples": workload.samples,
        },
        "design": {"runs": workload.runs},
        "model": {"name": workload.model, "hidden": [workload.hidden]},
        # Without the random crops, so that every contender can reach the same weights.
        "train": {k: keys[k] for k in ("rounds", "epochs", "batch_size", "lr")}
        | {"augment": False},
        "evaluate": {"count": 1},
    }
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    (folder / "task.json").write_text(json.dumps(keys))


def write_task(folder: Path) -> NDArray[np.float32]:
    """Write run 0 for the rivals, and return the weights at which fedcmi ends it."""
    job = make_job(read_study(folder / "study.toml", {}), None, make_options(device="cpu"), {})
    catalog, (study,) = Catalog(), job.studies
    plan = plan_simulation(job, catalog, lambda event: None)
    (run,) = start_stack(plan.points, [(0, 0)], {})
    population, size = catalog.population(study), study.population.samples
    x, y = population.dataset.x.astype(np.float32) / 255, population.dataset.y
    drawn = np.array(population.records(0, range(len(run.seats))))
    seats, rounds = np.flatnonzero(run.seats.takes_part), range(1, study.train.rounds + 1)
    rows = np.array([drawn[seat][run.design.selected(0, seat, 2 * size)] for seat in seats])

    def visits(round_: int, seat: int) -> NDArray[np.int64]:
        rng, train = generator(0, Purpose.TASK, 0, round_, seat), study.train
        return np.concatenate([own for _ in range(train.epochs) for own in epoch(train, size, rng)])

    order = [[visits(round_, seat) for seat in seats] for round_ in rounds]
    np.savez(
        folder / "task.npz",
        x=x[rows],
        y=y[rows],
        order=order,
        all_x=x[drawn.ravel()],
        all_y=y[drawn.ravel()],
        weights=run.state.weights,
    )
    _, connection = Local().connect(plan, LocalGrid(Node(job, catalog)), print)
    strategy = SelectedFedAvg([run], connection.placement, LossHook(lambda point, ended: None))
    for round_ in rounds:
        play_round(strategy, connection, round_)
    return run.state.weights
