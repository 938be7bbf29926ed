"""Simulated and real populations for the calibration, with learners in numpy.

Who takes part, and with which records, is decided by the product's own sampler.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from fedcmi_flwr.ledger import Facts, Role, Run, Table
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.partitions import partition
from fedcmi_flwr.study.keys import PopulationKeys, Study

# Trains on the records that a mask marks. Returns every record's loss, or its two logits.
Learner = Callable[[NDArray[np.bool_]], NDArray]
Shape = tuple[int, ...]

CLASSES, FEATURES = 10, 8
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))
UNEVEN_TEN = (12, 16, 25, 40, 60, 100, 160, 250, 400, 900)


def layout(kind: str, runs: int, clients: int, samples: int, sizes: Shape = ()) -> Selection:
    """Return a design's runs without losses. With `sizes`, the clients are one fixed pool."""
    length = {"paper": {"draws": runs // 15}, "crossval": {}}.get(kind, {"runs": runs})
    population = {"clients": clients, "samples": samples, "partition": "natural"}
    study = Study.model_validate({"population": population, "design": {"kind": kind, **length}})
    design, pool = (
        design_of(study),
        SimpleNamespace(names=list(map(str, range(len(sizes)))), sizes=sizes, minimums=()),
    )
    starts, laid_out = np.cumsum([0, *sizes]), []
    for index in range(runs):
        seats = design.assign(pool, index)
        seat = np.repeat(range(len(seats)), seats.sizes)
        record = place = np.arange(len(seat))
        if sizes:
            record = np.concatenate(
                [
                    starts[client] + design.records(sizes[client], seats.draw, position)
                    for position, client in enumerate(seats.clients)
                ]
            )
        chosen = np.concatenate(
            [design.split(study.seed, index, *pair) for pair in enumerate(seats.sizes)]
        )
        alike = np.where(chosen, seats.trained[seat], (seats.sizes - seats.trained)[seat])
        role, client = Role.of(seats.takes_part[seat], chosen), seats.clients[seat]
        table = Table(record, client, role, seats.sizes[seat] / alike, place)
        laid_out.append(Run(index, seats.draw, table, np.array([1]), {}))
    facts = Facts("", {}, "loss", "dependent", design.facts_for(pool), pool.names or None)
    return Selection(study.model_dump(), facts, "loss", 1, laid_out)


def trained(
    study: Selection, learner_of: Callable[[int], Learner], records: int, labels: NDArray | None
) -> Selection:
    """Return the study with its losses, given the learner of each draw.

    Learners give logits if there are `labels`, and then the metrics can be chosen too.
    """
    runs = []
    for run in study.runs:
        rows, mask = run.table.record, np.zeros(records, bool)
        mask[rows] = run.table.role == Role.TRAIN
        output = learner_of(run.draw)(mask)[rows]
        if labels is None:
            runs.append(replace(run, losses={"loss": output[None]}))
        else:
            losses = {"loss": (output.argmax(axis=1) != labels[rows])[None]}
            runs.append(replace(run, losses=losses, scores=output[None], labels=labels[rows]))
    highest = 1.0 if max(run.losses["loss"].max() for run in runs) <= 1 else None
    facts = replace(study.facts, losses={"loss": [0.0, highest]}, classes=["no", "yes"])
    return replace(study, facts=facts, runs=runs)


@dataclass(frozen=True)
class Endless:
    """Each draw has new clients. `make` gets the supersample's shape, and returns a learner."""

    make: Callable[[Generator, Shape], Learner]
    clients: int
    samples: int
    has_no_gap: bool = False

    def runs(self, kind: str, count: int) -> Selection:
        shape = self.clients, 2, self.samples, 2

        def learner_of(draw: int) -> Learner:
            learner = self.make(np.random.default_rng(draw), shape)
            return lambda mask: learner(mask.reshape(shape)).ravel()

        study = layout(kind, count, self.clients, self.samples)
        return trained(study, learner_of, int(np.prod(shape)), None)


def ridge(x: NDArray, y: NDArray, penalty: float = 1.0) -> Learner:
    """Return ridge regression: logits for booleans, 0-1 loss for classes, else squared loss."""
    x = np.column_stack([x, np.ones(len(x))])
    target = y if y.dtype.kind == "f" else np.eye(max(y.max(), 1) + 1)[y.astype(int)]

    def learn(mask: NDArray) -> NDArray:
        seen = x[mask.ravel()]
        gram = seen.T @ seen + penalty * np.eye(x.shape[1])
        output = x @ np.linalg.solve(gram, seen.T @ target[mask.ravel()])
        if y.dtype.kind == "b":
            return output
        return (output - y) ** 2 if y.dtype.kind == "f" else output.argmax(axis=1) != y

    return learn


def nearest_mean(x: NDArray, y: NDArray) -> Learner:
    def learn(mask: NDArray) -> NDArray:
        seen = np.unique(y[mask])
        member = y[mask] == seen[:, None]
        return seen[_nearest(x, member @ x[mask] / member.sum(axis=1, keepdims=True))] != y

    return learn


def _nearest(x: NDArray, examples: NDArray) -> NDArray:
    return (x @ examples.T - (examples**2).sum(axis=1) / 2).argmax(axis=-1)


@dataclass(frozen=True)
class Pool:
    """Fixed clients, whose records lie client after client in `x` and `y`."""

    x: NDArray
    y: NDArray
    sizes: Shape
    clients: int = 1  # with `samples`, the size of a supersample
    samples: int = 1
    learner: Callable[[NDArray, NDArray], Learner] = ridge
    has_no_gap: bool = False

    def runs(self, kind: str, count: int) -> Selection:
        return self.train(layout(kind, count, self.clients, self.samples, self.sizes))

    def train(self, study: Selection) -> Selection:
        learner = self.learner(self.x, self.y)
        labels = self.y.astype(int) if self.y.dtype.kind == "b" else None
        return trained(study, lambda draw: learner, len(self.y), labels)

    def with_penalty(self, penalty: float) -> "Pool":
        return replace(self, learner=partial(ridge, penalty=penalty))

    def sample(self, sizes: Shape, clients: Generator, records: Generator) -> "Pool":
        """Return a smaller pool of some of these clients, with some of their records."""
        large = np.flatnonzero(np.array(self.sizes) >= max(sizes))
        starts, chosen = np.cumsum([0, *self.sizes]), clients.choice(large, len(sizes), False)
        rows = np.concatenate(
            [
                starts[client] + records.choice(self.sizes[client], size, replace=False)
                for client, size in zip(chosen, sizes, strict=True)
            ]
        )
        return replace(self, x=self.x[rows], y=self.y[rows], sizes=sizes)


def _gaussian_classes(rng: Generator, shape: Shape) -> tuple[NDArray, NDArray]:
    """Each client has two of ten Gaussian classes, and an offset."""
    classes = rng.integers(CLASSES, size=(*shape[:2], 2, 1, 1))
    y = np.where(rng.random(shape) < 0.5, classes[:, :, 0], classes[:, :, 1])
    offset = rng.normal(0, 0.7, (*shape[:2], 1, 1, FEATURES))
    return CENTRES[y] + offset + rng.normal(size=(*shape, FEATURES)), y


def _memoriser(rng: Generator, shape: Shape) -> Learner:
    x, y = _gaussian_classes(rng, shape)
    return lambda mask: y[mask][_nearest(x, x[mask])] != y


def _ignores_its_data(rng: Generator, shape: Shape, *, continuous: bool = False) -> Learner:
    rate = rng.beta(2, 8, (*shape[:2], 1, 1))
    if continuous:
        return lambda mask: rng.beta(4 * rate, 4 * (1 - rate), shape)
    return lambda mask: rng.random(shape) < rate


def _fails_on_rare_clients(rng: Generator, shape: Shape) -> Learner:
    """It errs one time in ten, and always on a rare client (2% of them) that took no part."""
    rare, errors = rng.random((*shape[:2], 1, 1)) < 0.02, rng.random(shape) < 0.1
    return lambda mask: errors | (rare & ~mask.any(axis=(2, 3), keepdims=True))


def _tailed(noise: Callable[[Generator, Shape], NDArray]) -> Endless:
    """A loss is `noise` times its client's scale, less a fifth at each level of taking part."""

    def make(rng: Generator, shape: Shape) -> Learner:
        loss = noise(rng, shape) * rng.lognormal(0, 0.5, (*shape[:2], 1, 1))
        return lambda mask: loss * 0.8**mask * 0.8 ** mask.any(axis=(2, 3), keepdims=True)

    return Endless(make, clients=10, samples=20)


def digit_shards(penalty: float = 1.0) -> Endless:
    x, y = load_digits(return_X_y=True)
    keys = PopulationKeys(partition="shards", clients=20, samples=20)

    def make(rng: Generator, shape: Shape) -> Learner:
        rows = partition(y, keys, rng).ravel()
        return ridge(x[rows] / 16, y[rows], penalty)

    return Endless(make, keys.clients, keys.samples)


def gaussian_pool(sizes: Shape, clients: int, samples: int, seed: int) -> Pool:
    """Return a pool of clients that have two of ten Gaussian classes, and an offset."""
    rng, owner = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    y = rng.integers(CLASSES, size=(len(sizes), 2))[owner, rng.integers(2, size=len(owner))]
    offset = rng.normal(0, 0.7, (len(sizes), FEATURES))[owner]
    x = CENTRES[y] + offset + rng.normal(size=offset.shape)
    return Pool(x, y, sizes, clients, samples, nearest_mean)


def simulated() -> dict[str, Endless | Pool]:
    pareto_sizes = tuple(round(10 * (100 / rank) ** 0.75) for rank in range(1, 101))
    return {
        "stable": Endless(lambda *args: nearest_mean(*_gaussian_classes(*args)), 20, 50),
        "memoriser": Endless(_memoriser, 10, 20),
        "zero gap": Endless(_ignores_its_data, 20, 20, has_no_gap=True),
        "zero gap, continuous": Endless(partial(_ignores_its_data, continuous=True), 20, 20, True),
        "rare clients": Endless(_fails_on_rare_clients, 20, 20),
        "lognormal": _tailed(lambda rng, shape: rng.lognormal(0, 1.5, shape)),
        "Pareto": _tailed(lambda rng, shape: rng.pareto(3, shape)),
        "digit shards": digit_shards(),
        # In this one, the largest client does far worse when one other is unseen with it.
        "pool of 10": gaussian_pool(UNEVEN_TEN, 4, 6, seed=2),
        "pool of 20": gaussian_pool(UNEVEN_TEN * 2, 8, 6, seed=0),
        "pool of 100": gaussian_pool(pareto_sizes, 20, 5, seed=0),
    }


@dataclass(frozen=True)
class Sites:
    """Sites that differ in their label noise, and in how far their rule is from the common one."""

    noise_and_drift: Callable[[Generator, int], tuple[Any, Any]]

    def sample(self, sizes: Shape, clients: Generator, records: Generator) -> Pool:
        count, features = len(sizes), 5
        noise, drift, _ = np.broadcast_arrays(*self.noise_and_drift(clients, count), sizes)
        rule = features**-0.5 + drift[:, None] * clients.normal(size=(count, features))
        owner = np.repeat(range(count), sizes)
        x = records.normal(size=(len(owner), features))
        score = (x * rule[owner]).sum(axis=1) + noise[owner] * records.normal(size=len(owner))
        return Pool(x, score > 0, sizes)


SITES = {
    "uniform": Sites(lambda rng, count: (rng.uniform(0.3, 1.5, count), rng.uniform(0, 0.6, count))),
    "Pareto drift": Sites(lambda rng, count: (0.4, 0.5 * rng.pareto(2.5, count))),
    "odd tenth": Sites(lambda rng, count: (0.5, 0.2 + 1.3 * (rng.random(count) < 0.1))),
}


def _natural(x: NDArray, y: NDArray, client: NDArray, clients: int, samples: int) -> Pool:
    """Return the pool of the clients that have enough records to be drawn."""
    _, owner, sizes = np.unique(client, return_inverse=True, return_counts=True)
    large, rows = sizes >= 2 * samples, np.argsort(owner, kind="stable")
    rows = rows[large[owner[rows]]]
    return Pool(x[rows], y[rows], tuple(sizes[large].tolist()), clients, samples)


def _of_table(table: pd.DataFrame, label: str, client: str, clients: int, samples: int) -> Pool:
    x = pd.get_dummies(table.drop(columns=[label, client]), drop_first=True).to_numpy(float)
    y = table[label].to_numpy()
    y = y > 0 if y.dtype.kind == "i" else y - y.mean()
    return _natural(
        (x - x.mean(axis=0)) / x.std(axis=0), y, table[client].to_numpy(), clients, samples
    )


def _hospitals(file: Path) -> Pool:
    table = pd.read_csv(file, usecols=["hospital", "age", "sex", "cp", "disease"])
    return _of_table(table, "disease", "hospital", 2, 20)


def _countries(file: Path) -> Pool:
    table = pd.read_csv(file, usecols=["COUNTRY", "RCONSC", "SEX", "AGE", "RSBP", "ID14"])
    return _of_table(table, "ID14", "COUNTRY", 5, 50)


def _patients(file: Path) -> Pool:
    table = pd.read_csv(file, sep="\t").drop(columns="motor_UPDRS")
    return _of_table(table, "total_UPDRS", "subject#", 10, 20)


def _schools(file: Path) -> Pool:
    return _of_table(pd.read_csv(file).drop(columns="cses"), "mAch", "school", 20, 7)


def _writers(file: Path) -> Pool:
    """Return the first 120 writers' digits, shrunk to 7 x 7."""
    with np.load(file) as arrays:
        rows = np.isin(client := arrays["client"], np.unique(client)[:120])
        x = arrays["x"][rows].reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49) / 255
        return _natural(x, arrays["y"][rows].astype(int), client[rows], 10, 20)


def _documents(file: Path) -> Pool:
    """Return the sentences' valence, with their words hashed to 64 counts."""
    table = pd.read_csv(file, keep_default_na=False)
    hashes = ([crc32(word.encode()) % 64 for word in text.lower().split()] for text in table.text)
    x = np.array([np.bincount(np.array(words, int), minlength=64) for words in hashes])
    return _natural(x, table.valence.to_numpy() - 3, table.client.to_numpy(), 10, 10).with_penalty(
        30
    )


FILES = {
    "hospitals": (_hospitals, "heart.csv"),
    "countries": (_countries, "ist.csv"),
    "patients": (_patients, "parkinsons_updrs.data"),
    "schools": (_schools, "Hsb82.csv"),
    "writers": (_writers, "mnist_writers.npz"),
    "documents": (_documents, "emobank_documents.csv"),
}


def real(folder: Path | None) -> dict[str, Pool]:
    """Return the real pools whose files are in the folder, and say which are skipped."""
    pools = {}
    for name, (read, file) in FILES.items():
        if folder and (folder / file).is_file():
            pools[name] = read(folder / file)
        else:
            print(
                f"Skipping the real pool `{name}`: it needs --data with a folder that has {file}."
            )
    return pools
