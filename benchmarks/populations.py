"""Populations for the calibration, each a source of runs under any design."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fedcmi_flwr
from fedcmi_flwr.analysis.bounds import BOUNDS
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.ledger import Facts, Ledger, Role, Run, Table
from fedcmi_flwr.results.selection import Selection, select
from fedcmi_flwr.sampling.designs import sampler
from fedcmi_flwr.study.keys import Study

# Trains on the records that a mask marks, and returns every record's loss.
Learner = Callable[[NDArray[np.bool_]], NDArray]
Shape = tuple[int, int, int, int]

CLASSES, FEATURES = 10, 8
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))
# The runs that a population gives under each design, for the trials to resample.
EVERY_DESIGN = {"mirror": 1200, "paper": 900, "audit": 400, "split": 500}
OF_A_POOL = {"mirror": 1200, "split": 500}


def _design(kind: str, runs: int) -> dict[str, Any]:
    return {"kind": kind, **({"draws": runs // 15} if kind == "paper" else {"runs": runs})}


@dataclass(frozen=True)
class Simulated:
    """A learner in numpy, on the clients, records and bits that the product's sampler chooses.

    Without `sizes` each draw has new clients, and `make` gets the supersample's shape. With them
    the clients are one fixed pool, and it gets each record's client.
    """

    make: Callable[[np.random.Generator, Any], Learner]
    clients: int
    samples: int
    known: dict[str, float] = field(default_factory=dict)  # what has a closed form
    highest: float | None = 1.0  # of the loss
    sizes: tuple[int, ...] = ()
    seed: int = 0  # of the pool
    only: tuple[str, ...] = ()  # the designs, if not all that it can have

    @property
    def designs(self) -> dict[str, int]:
        every = OF_A_POOL if self.sizes else EVERY_DESIGN
        return {design: every[design] for design in self.only or every}

    def runs(self, kind: str, count: int) -> Selection:
        population = {"clients": self.clients, "samples": self.samples, "partition": "natural"}
        study = Study.model_validate({"population": population, "design": _design(kind, count)})
        design, rng = sampler(study), np.random.default_rng([*kind.encode()])
        pool = SimpleNamespace(names=list(map(str, range(len(self.sizes)))), sizes=self.sizes)
        owner, starts = np.repeat(range(len(self.sizes)), self.sizes), np.cumsum([0, *self.sizes])
        shape = owner.shape if self.sizes else (self.clients, 2, self.samples, 2)
        learner = self.make(np.random.default_rng(self.seed), owner) if self.sizes else None
        runs, place = [], np.arange(np.prod(shape))
        for index in range(count):
            seats = design.seats(pool, index)
            record, seat = place, np.repeat(range(len(seats)), seats.sizes)
            if self.sizes:
                record = np.concatenate(
                    [
                        starts[client] + design.records(self.sizes[client], seats.draw, at)
                        for at, client in enumerate(seats.clients)
                    ]
                )
            elif not runs or seats.draw != runs[-1].draw:
                learner = self.make(rng, shape)
            chosen = np.concatenate(
                [design.selected(index, at, size) for at, size in enumerate(seats.sizes)]
            )
            role, trained = Role.of(seats.takes_part[seat], chosen), np.zeros(len(place), bool)
            trained[record] = role == Role.TRAIN
            loss = learner(trained.reshape(shape)).ravel()[record]
            alike = np.where(chosen, seats.trained[seat], (seats.sizes - seats.trained)[seat])
            weight = (seats.sizes[seat] / alike).astype(np.float32)
            client = seats.clients[seat].astype(np.int32)
            table = Table(record, client, role, weight, place[: len(role)])
            runs.append(Run(index, seats.draw, table, np.array([1]), {"loss": loss[None]}))
        losses, names = {"loss": [0.0, self.highest]}, pool.names or None
        facts = Facts("", losses, "loss", "dependent", design.facts_for(pool), names)
        return Selection(study.model_dump(), facts, "loss", 1, runs)


@dataclass(frozen=True)
class Trained:
    """A study that the local engine trains into `folder`. A second call resumes."""

    study: dict[str, Any]
    folder: Path
    designs: dict[str, int]
    known: dict[str, float] = field(default_factory=dict)

    def runs(self, kind: str, count: int) -> Selection:
        keys = self.study | {"design": _design(kind, count), "evaluate": {"count": 1}}
        fedcmi_flwr.run(keys, out=self.folder / kind, engine="local", report=False, quiet=True)
        selection = select(Ledger(self.folder / kind), 0, None, None)
        return replace(selection, runs=selection.runs[:count])


def digit_shards(folder: Path) -> Trained:
    study = {
        "data": {"source": "digits"},
        "population": {"partition": "shards", "clients": 20, "samples": 20},
        "model": {"name": "mlp", "hidden": [64]},
        "train": {"rounds": 40, "epochs": 5, "lr": 0.5},
    }
    return Trained(study, folder, {"mirror": 800})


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
    return _nearest_mean(*_gaussian_classes(rng, shape))


def nearest_mean_of_a_pool(rng: np.random.Generator, owner: NDArray) -> Learner:
    own = rng.integers(CLASSES, size=(owner.max() + 1, 2))
    y = own[owner, rng.integers(2, size=len(owner))]
    offset = rng.normal(0, 0.7, (len(own), FEATURES))[owner]
    return _nearest_mean(CENTRES[y] + offset + rng.normal(size=offset.shape), y)


def never_changes(rng: np.random.Generator, owner: NDArray) -> Learner:
    """It errs on the same records in every run, and far more often on small clients."""
    sizes = np.bincount(owner)
    rate = 0.7 - 0.6 * np.log(sizes / sizes.min()) / np.log(sizes.max() / sizes.min())
    wrong = rng.random(len(owner)) < rate[owner]
    return lambda trained: wrong


def _nearest_mean(x: NDArray, y: NDArray) -> Learner:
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
FOUR = (20, 60, 200, 1500)
TEN = (12, 16, 25, 40, 60, 100, 160, 250, 400, 900)
# Pareto's law: from 316 records down to 10.
HUNDRED = tuple(round(10 * (100 / rank) ** 0.75) for rank in range(1, 101))

SIMULATED = {
    "stable": Simulated(nearest_mean, clients=20, samples=50),
    "memoriser": Simulated(nearest_neighbour, clients=10, samples=20),
    "zero gap": Simulated(ignores_its_data, clients=20, samples=20, known=_NO_GAP),
    "rare clients": Simulated(fails_on_rare_clients, clients=20, samples=20, known=_RARE_GAP),
    "zero gap, graded": Simulated(ignores_its_data_graded, clients=20, samples=20, known=_NO_GAP),
    "averaging": Simulated(averages, clients=10, samples=4, highest=None),
    "constant, 4 clients": Simulated(never_changes, 2, 10, known=_NO_GAP, sizes=FOUR),
    "constant, 100 clients": Simulated(never_changes, 20, 5, known=_NO_GAP, sizes=HUNDRED),
    "stable, 10 clients": Simulated(nearest_mean_of_a_pool, 4, 6, sizes=TEN),
    # The worst of six such pools that were tried.
    "stable, 10 others": Simulated(nearest_mean_of_a_pool, 4, 6, sizes=TEN, seed=2),
    "stable, 100 clients": Simulated(nearest_mean_of_a_pool, 20, 5, sizes=HUNDRED),
}


def tailed(noise: Callable[[np.random.Generator, Shape], NDArray]) -> Simulated:
    """A record's loss is `noise` times its client's scale. Taking part takes a fifth off that, and
    being trained on another fifth."""

    def make(rng: np.random.Generator, shape: Shape) -> Learner:
        loss = noise(rng, shape) * rng.lognormal(0, 0.5, (*shape[:2], 1, 1))
        return lambda trained: loss * 0.8**trained * 0.8 ** trained.any(axis=(2, 3), keepdims=True)

    return Simulated(make, clients=10, samples=20, highest=None, only=("mirror",))


LOGNORMAL = tailed(lambda rng, shape: rng.lognormal(0, 1.5, shape))
# No interval's form or constant was chosen on these.
HELD_OUT = {
    "Pareto": tailed(lambda rng, shape: rng.pareto(3, shape)),
    "Weibull": tailed(lambda rng, shape: rng.weibull(0.6, shape)),
    "gamma": tailed(lambda rng, shape: rng.gamma(4, size=shape)),
    "zero gap, gamma": Simulated(
        lambda rng, shape: lambda trained: rng.gamma(2, size=shape),
        *(10, 20, _NO_GAP),
        highest=None,
        only=("mirror",),
    ),
}
