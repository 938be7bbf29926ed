"""Populations whose true gaps are known, each a source of runs under any design."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import fedcmi_flwr
from fedcmi_flwr.analysis.bounds import BOUNDS
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.analysis.pooled import Range
from fedcmi_flwr.ledger import Ledger, Role, Run, Supersample, supersample

# Trains on the records that a mask [K, 2, n, 2] marks, and returns every record's loss.
Learner = Callable[[NDArray[np.bool_]], NDArray]
Shape = tuple[int, int, int, int]

RUNS_PER_DRAW = {"fresh": 1, "mirror": 2, "paper": 15}
CLASSES, FEATURES = 10, 8
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))


@dataclass(frozen=True)
class Simulated:
    draw: Callable[[np.random.Generator, Shape], Learner]
    clients: int
    samples: int
    known: dict[str, float] = field(default_factory=dict)  # what has a closed form
    loss_range: Range | None = (0, 1)

    def runs(self, design: str, count: int, seed: int = 0) -> Supersample:
        rng = np.random.default_rng([seed, *design.encode()])
        shape = self.clients, 2, self.samples, 2
        per_draw = RUNS_PER_DRAW.get(design, count)  # an audit has one draw
        rows = []
        for run in range(count):
            first = run % per_draw == 0
            if first:
                learner = self.draw(rng, shape)
            if first or design == "audit":
                V = rng.integers(2, size=self.clients, dtype=np.int8)
            if first or design != "mirror":
                U = rng.integers(2, size=shape[:3], dtype=np.int8)
            else:
                V = 1 - V
            trained = (V[:, None] == [0, 1])[:, :, None, None] & (U[..., None] == [0, 1])
            rows.append((learner(trained), V, U, run // per_draw))
        return Supersample(*map(np.array, zip(*rows, strict=True)))

    def split_risks(self, count: int, seed: int = 0) -> NDArray:
        """[run, 3] under design `split`: a fifth of the clients and of the records are held out."""
        rng = np.random.default_rng([seed, *b"split"])
        shape = self.clients, 2, self.samples, 2
        clients, records = 2 * self.clients, 2 * self.samples
        # Clients and records come in random order, so the first of each can be the held-out ones.
        takes_part = (np.arange(clients) >= clients // 5).reshape(-1, 2, 1, 1)
        chosen = (np.arange(records) >= records // 5).reshape(-1, 2)
        roles = takes_part & chosen, takes_part & ~chosen, ~takes_part & ~chosen
        losses = (self.draw(rng, shape)(roles[0]) for _ in range(count))
        return np.array([[loss[role].mean() for role in roles] for loss in losses])


@dataclass(frozen=True)
class DigitShards:
    """FedAvg on digits in the paper's shards, through the local engine. A second call resumes."""

    folder: Path
    known: dict[str, float] = field(default_factory=dict)
    loss_range: Range = (0, 1)

    def runs(self, design: str, count: int, seed: int = 0) -> Supersample:
        return supersample(self._train(design, count, seed), 20, "error", 40)

    def split_risks(self, count: int, seed: int = 0) -> NDArray:
        roles = Role.TRAIN, Role.VAL, Role.UNSEEN
        return np.array(
            [
                [run.losses["error"][-1, run.table.role == role].mean() for role in roles]
                for run in self._train("split", count, seed)
            ]
        )

    def _train(self, design: str, count: int, seed: int) -> list[Run]:
        size = {"draws": count // RUNS_PER_DRAW["paper"]} if design == "paper" else {"runs": count}
        study = {
            "seed": seed,
            "data": {"source": "digits"},
            "population": {"partition": "shards", "clients": 20, "samples": 20},
            "design": {"kind": design, **size},
            "model": {"name": "mlp", "hidden": [64]},
            "train": {"rounds": 40, "epochs": 5, "lr": 0.5},
            "evaluate": {"count": 1},
        }
        out = self.folder / f"digits-{design}"
        fedcmi_flwr.run(study, out=out, engine="local", report=False, quiet=True)
        return Ledger(out).runs(0, loss="error")[:count]


def _gaussian_classes(rng: np.random.Generator, shape: Shape) -> tuple[NDArray, NDArray]:
    """Each client has two of ten Gaussian classes, and an offset of its own."""
    own = rng.integers(CLASSES, size=(*shape[:2], 2))
    y = np.where(rng.random(shape) < 0.5, own[..., 0, None, None], own[..., 1, None, None])
    offset = rng.normal(0, 0.7, (*shape[:2], 1, 1, FEATURES))
    return CENTRES[y] + offset + rng.normal(size=(*shape, FEATURES)), y


def _nearest(x: NDArray, examples: NDArray) -> NDArray:
    scores = x.reshape(-1, FEATURES) @ examples.T - (examples**2).sum(axis=1) / 2
    return scores.argmax(axis=1).reshape(x.shape[:-1])


def nearest_mean(rng: np.random.Generator, shape: Shape) -> Learner:
    x, y = _gaussian_classes(rng, shape)

    def learn(trained: NDArray) -> NDArray:
        seen = np.unique(y[trained])
        member = y[trained] == seen[:, None]
        means = member @ x[trained] / member.sum(axis=1, keepdims=True)
        return seen[_nearest(x, means)] != y

    return learn


def nearest_neighbour(rng: np.random.Generator, shape: Shape) -> Learner:
    x, y = _gaussian_classes(rng, shape)
    return lambda trained: y[trained][_nearest(x, x[trained])] != y


def ignores_its_data(rng: np.random.Generator, shape: Shape) -> Learner:
    difficulty = rng.beta(2, 8, (*shape[:2], 1, 1))
    return lambda trained: rng.random(shape) < difficulty


def ignores_its_data_graded(rng: np.random.Generator, shape: Shape) -> Learner:
    difficulty = rng.beta(2, 8, (*shape[:2], 1, 1))
    return lambda trained: rng.beta(4 * difficulty, 4 * (1 - difficulty), shape)


def averages(rng: np.random.Generator, shape: Shape) -> Learner:
    """Theorem 6.1's setting: the mean of Gaussian clients' records, under squared loss."""
    z = rng.normal(size=(*shape[:2], 1, 1, FEATURES)) + rng.normal(size=(*shape, FEATURES))
    return lambda trained: ((z - z[trained].mean(axis=0)) ** 2).sum(axis=-1)


def fails_on_rare_clients(rng: np.random.Generator, shape: Shape) -> Learner:
    """It errs one time in ten, and always on a rare client (2% of them) that took no part."""
    rare = rng.random((*shape[:2], 1, 1)) < 0.02

    def learn(trained: NDArray) -> NDArray:
        return (rng.random(shape) < 0.1) | (rare & ~trained.any(axis=(2, 3), keepdims=True))

    return learn


_NO_GAP = dict.fromkeys((*GAPS, *BOUNDS), 0.0)
_RARE_GAP = {"participation": 0.02 * 0.9, "out_of_sample": 0.0, "total": 0.02 * 0.9}

SIMULATED = {
    "stable": Simulated(nearest_mean, clients=20, samples=50),
    "memoriser": Simulated(nearest_neighbour, clients=10, samples=20),
    "zero gap": Simulated(ignores_its_data, clients=20, samples=20, known=_NO_GAP),
    "rare clients": Simulated(fails_on_rare_clients, clients=20, samples=20, known=_RARE_GAP),
    "zero gap, graded": Simulated(ignores_its_data_graded, clients=20, samples=20, known=_NO_GAP),
    "averaging": Simulated(averages, clients=10, samples=4, loss_range=None),
}
