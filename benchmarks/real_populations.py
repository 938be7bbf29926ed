"""Populations of real records for the calibration, under ridge regression in numpy."""

from collections.abc import Callable
from pathlib import Path
from zlib import crc32

import numpy as np
import pandas as pd
from matplotlib.cbook import get_sample_data
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from benchmarks.populations import Learner, Shape, Simulated
from fedcmi_flwr.sampling.partitions import partition
from fedcmi_flwr.study.keys import PopulationKeys


def ridge(x: NDArray, y: NDArray, penalty: float = 1.0) -> Learner:
    """Whole numbers are classes, with 0-1 loss. Other targets get squared loss."""
    x, is_class = np.column_stack([x, np.ones(len(x))]), y.dtype.kind == "i"
    target = np.eye(y.max() + 1)[y] if is_class else y

    def learn(trained: NDArray) -> NDArray:
        seen, wanted = x[trained.ravel()], target[trained.ravel()]
        found = x @ np.linalg.solve(seen.T @ seen + penalty * np.eye(x.shape[1]), seen.T @ wanted)
        return found.argmax(axis=1) != y if is_class else (found - y) ** 2

    return learn


def dealt_digits(kind: str, clients: int, samples: int) -> Simulated:
    """New clients in each draw, from one of the product's partitions."""
    x, y = load_digits(return_X_y=True)
    keys = PopulationKeys(partition=kind, clients=clients, samples=samples)

    def make(rng: np.random.Generator, shape: Shape) -> Learner:
        rows = partition(y, keys, rng).ravel()
        return ridge(x[rows] / 16, y[rows])

    return Simulated(make, clients, samples, only=("mirror",))


def natural(
    x: NDArray, y: NDArray, client: NDArray, clients: int, samples: int, penalty: float = 1.0
) -> Simulated:
    """A fixed pool, of the clients that have enough records to be drawn."""
    _, owner, sizes = np.unique(client, return_inverse=True, return_counts=True)
    large = sizes >= 2 * samples
    rows = np.argsort(owner, kind="stable")
    rows = rows[large[owner[rows]]]
    learner, highest = ridge(x[rows], y[rows], penalty), 1.0 if y.dtype.kind == "i" else None
    return Simulated(
        lambda rng, owner: learner, clients, samples, highest=highest, sizes=(*sizes[large],)
    )


def _of_table(table: pd.DataFrame, label: str, client: str, *sizes: int) -> Simulated:
    x = pd.get_dummies(table.drop(columns=[label, client]), drop_first=True).to_numpy(float)
    x, y = (x - x.mean(axis=0)) / x.std(axis=0), table[label].to_numpy()
    return natural(x, y if y.dtype.kind == "i" else y - y.mean(), table[client].to_numpy(), *sizes)


def stocks() -> Simulated:
    """Matplotlib's ten monthly price series: how far each moves, from its last three moves."""
    with get_sample_data("Stocks.csv") as file:
        prices = pd.read_csv(file, comment="#", index_col="Date")
    moves = 100 * np.log(prices[prices.index.str.endswith("-01")]).diff().abs()
    columns = {f"before_{lag}" if lag else "move": moves.shift(lag).stack() for lag in range(4)}
    table = pd.DataFrame(columns).dropna().rename_axis(["date", "stock"]).droplevel("date")
    return _of_table(table.reset_index(), "move", "stock", 4, 20)


def schools(file: Path) -> Simulated:
    return _of_table(pd.read_csv(file).drop(columns="cses"), "mAch", "school", 20, 7)


def hospitals(file: Path) -> Simulated:
    table = pd.read_csv(file, usecols=["hospital", "age", "sex", "cp", "disease"])
    return _of_table(table, "disease", "hospital", 2, 20)


def patients(file: Path) -> Simulated:
    table = pd.read_csv(file, sep="\t").drop(columns="motor_UPDRS")
    return _of_table(table, "total_UPDRS", "subject#", 10, 20)


def writers(file: Path) -> Simulated:
    """The first 120 writers' digits, shrunk to 7 x 7."""
    with np.load(file) as arrays:
        rows = np.isin(client := arrays["client"], np.unique(client)[:120])
        x = arrays["x"][rows].reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49) / 255
        return natural(x, arrays["y"][rows].astype(int), client[rows], 10, 20)


def documents(file: Path) -> Simulated:
    """A sentence's valence, from its words hashed to 64 counts."""
    table = pd.read_csv(file, keep_default_na=False)
    words = ([crc32(word.encode()) % 64 for word in text.lower().split()] for text in table.text)
    x = np.array([np.bincount(np.array(own, int), minlength=64) for own in words])
    return natural(x, table.valence.to_numpy() - 3, table.client.to_numpy(), 10, 10, penalty=30)


FILES: dict[str, tuple[Callable[[Path], Simulated], str]] = {
    "schools": (schools, "Hsb82.csv"),
    "hospitals": (hospitals, "heart.csv"),
    "patients": (patients, "parkinsons_updrs.data"),
    "writers": (writers, "mnist_writers.npz"),
    "documents": (documents, "emobank_documents.csv"),
}
