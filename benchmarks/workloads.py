"""The workloads, on generated data, and one run of each as files that a rival can read."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from numpy.typing import NDArray

from benchmarks.rivals import modules
from fedcmi_flwr.clients.batches import epoch
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.engines.local import LocalGrid
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.planning.plan import plan_simulation
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.hook import LossHook
from fedcmi_flwr.strategies.rounds import Rounds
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
    is_own: bool = False  # whether `model` is in rivals/modules.py
    options: dict[str, float] = field(default_factory=dict)
    optimizer: str = "SGD"
    momentum: float = 0.0
    own_function: bool = False  # whether fedcmi takes those steps by a user's function
    classes: int = 10
    tokens: bool = False
    is_uneven: bool = False  # clients then have from 2 to `samples` records
    source: str | None = None  # a file with clients of its own, in place of generated data

    @property
    def is_comparable(self) -> bool:
        """With dropout, each contender has masks of its own."""
        return not self.options.get("dropout")


def own(model: str, shape: tuple[int, ...], clients: int, samples: int, **more: Any) -> Workload:
    return Workload(model, shape, clients, samples, **{"runs": 16, "is_own": True} | more)


MNIST = (1, 28, 28)
ADAM = {"optimizer": "Adam", "lr": 0.001}
TABLE = own("table", (20,), 20, 16, rounds=12, classes=2, options={"dropout": 0.1}, **ADAM)
WORKLOADS = {
    "digits-mlp": Workload("mlp", (64,), clients=20, samples=20, runs=45, rounds=32),
    "mnist-mlp": Workload("mlp", MNIST, clients=50, samples=50, runs=16, rounds=10, hidden=200),
    "mnist-cnn-n10": Workload("mnist-cnn", MNIST, clients=50, samples=10, runs=2, rounds=4),
    "mnist-cnn-n100": Workload("mnist-cnn", MNIST, clients=10, samples=100, runs=2, rounds=4),
    # At a rate of 0.01, its 40 steps magnify rounding until even two rivals differ by 0.01.
    "cifar-cnn": Workload(
        "cifar-cnn", (3, 32, 32), 4, samples=100, runs=2, rounds=3, batch_size=50, lr=0.001
    ),
    "own-table": TABLE,
    "own-table-no-dropout": replace(TABLE, options={"dropout": 0.0}, rounds=6),
    "own-mlp": own("mlp", (64,), 20, 20, rounds=12, momentum=0.9),
    "own-logistic": own("logistic", (20,), 70, 100, rounds=10, classes=2, is_uneven=True),
    "own-transformer": own("Transformer", (20,), 20, 10, runs=8, rounds=6, tokens=True, **ADAM),
    "own-lenet": own("lenet", MNIST, 20, 20, runs=2, rounds=10, batch_size=10),
    "own-lstm": own("Characters", (40,), 10, 20, runs=2, rounds=10, tokens=True),
    "own-function": own("mlp", (64,), 20, 20, runs=8, rounds=12, momentum=0.9, own_function=True),
}


def write_study(workload: Workload, folder: Path, design: dict[str, Any] | None = None) -> None:
    keys = asdict(workload)
    sizes = {"clients": workload.clients, "samples": workload.samples}
    study: dict[str, Any] = {
        "data": {"source": "data.npz", "inputs": "raw" if workload.tokens else "pixels"},
        "population": {"partition": "shards" if workload.classes > 2 else "iid", **sizes},
        "design": design or {"runs": workload.runs},
        "model": {"name": workload.model},
        "train": {k: keys[k] for k in ("rounds", "epochs", "batch_size", "lr")},
        "evaluate": {"count": 1},
    }
    if workload.source:
        study["data"]["source"], study["population"]["partition"] = workload.source, "natural"
    else:
        np.savez(folder / "data.npz", **_data(workload))
    if workload.model == "mlp":
        study["model"]["hidden"] = [workload.hidden]
    if workload.model == "cifar-cnn":  # so that every contender can reach the same weights
        study["train"]["augment"] = False
    if workload.is_own:
        study["model"] = {
            "name": f"{modules.__file__}:{workload.model}",
            "options": workload.options,
        }
    if workload.is_uneven:
        study["population"], study["design"]["kind"] = {"partition": "natural"}, "split"
    if workload.own_function:
        study["method"] = {"name": f"{modules.__file__}:train"}
    else:
        momentum = {"momentum": workload.momentum} if workload.momentum else {}
        study["optimizer"] = {"name": workload.optimizer, "options": momentum}
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    (folder / "task.json").write_text(json.dumps(keys))


def _data(workload: Workload) -> dict[str, Any]:
    """A pattern for each class, under noise."""
    rng, count, more = np.random.default_rng(0), 4 * workload.clients * workload.samples, {}
    if workload.is_uneven:
        sizes = np.linspace(2, workload.samples, workload.clients).round().astype(int)
        count, more = sizes.sum(), {"client": np.repeat(np.arange(len(sizes)), sizes)}
    y = rng.integers(workload.classes, size=count)
    patterns = rng.integers(128, size=(workload.classes, *workload.shape), dtype=np.uint8)
    x = patterns[y] + rng.integers(128, size=(count, *workload.shape), dtype=np.uint8)
    return {
        "x": x.astype(np.int64) * modules.TOKENS // 256 if workload.tokens else x,
        "y": y,
        **more,
    }


def start_rounds(
    folder: Path, keys: dict[str, Any], device: str, runs: int | None = None
) -> Rounds:
    """Return a study's first runs, by default all, to be played in this process."""
    job = make_job(read_study(folder / "study.toml", keys), None, make_options(device=device), {})
    plan = plan_simulation(job, catalog := Catalog(), lambda event: None)
    members = [(0, run) for run in range(runs or plan.points[0].runs)]
    connection = LocalGrid(Node(job, catalog)).connection
    hook = LossHook(lambda point, ended: None)
    return Rounds(start_stack(plan.points, members, job.code), connection, hook)


def write_task(folder: Path, *, trains: bool = True) -> NDArray[np.float32]:
    """Write run 0 for the rivals, and return the weights at which fedcmi ends it."""
    played = start_rounds(folder, {}, "cpu", runs=1)
    (run,) = played.stack
    study, population = run.study, Catalog().population(run.study)
    drawn = population.records(0, range(len(run.assignment)))
    seats, rounds = np.flatnonzero(run.assignment.takes_part), range(1, study.train.rounds + 1)
    rows = {
        seat: drawn[seat][run.design.split(study.seed, 0, seat, len(drawn[seat]))] for seat in seats
    }
    trained, every = (
        Records.of(population.dataset).take(np.concatenate(own))
        for own in ([*rows.values()], drawn)
    )

    def visits(round_: int, seat: int) -> NDArray[np.int64]:
        rng, train, size = generator(0, Purpose.TASK, 0, round_, seat), study.train, len(rows[seat])
        return np.concatenate([own for _ in range(train.epochs) for own in epoch(train, size, rng)])

    np.savez(
        folder / "task.npz",
        **{name: values.numpy() for name, values in trained.items()},
        **{f"all_{name}": values.numpy() for name, values in every.items()},
        sizes=[len(own) for own in rows.values()],
        order=[np.concatenate([visits(round_, seat) for seat in seats]) for round_ in rounds],
        weights=run.state.weights,
    )
    for round_ in rounds if trains else ():
        played.train(round_)
    return run.state.weights
