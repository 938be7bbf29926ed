"""Making new clients out of a data set that has none.

Each partition takes the labels and returns [clients, size] positions in them, none twice.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.study.keys import PopulationKeys

Rows = NDArray[np.int64]


class ShortageError(Exception):
    """There are too few records for a draw."""


def rows_by_client(owner: NDArray[Any]) -> dict[Any, Rows]:
    """Return each client's records, in the order of the ids, given each record's client."""
    names, position, counts = np.unique(owner, return_inverse=True, return_counts=True)
    rows = np.split(np.argsort(position, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(names.tolist(), rows, strict=True))


def partition(y: NDArray[Any], population: PopulationKeys, rng: np.random.Generator) -> Rows:
    """Draw 2K clients of 2n records. The clients, and each one's records, are in random order."""
    clients, size = 2 * population.clients, 2 * population.samples
    if clients * size > len(y):
        raise ShortageError(f"needs {clients * size:,} records, and there are {len(y):,}")
    match population.partition:
        case "iid":
            rows = rng.choice(len(y), (clients, size), replace=False)
        case "shards":
            rows = _shards(y, clients, size, rng)
        case "classes":
            rows = _deal(y, _two_labels(np.bincount(y), clients, size, rng), rng)
        case _:
            rows = _deal(y, _dirichlet(np.bincount(y), clients, size, population.alpha, rng), rng)
    return rng.permutation(rng.permuted(rows, axis=1))


def _shards(y: NDArray[Any], clients: int, size: int, rng: np.random.Generator) -> Rows:
    """Sort by label, cut into shards, and give each client two (McMahan et al. 2017)."""
    chosen = rng.choice(len(y), clients * size, replace=False)
    by_label = chosen[np.argsort(y.reshape(len(y), -1)[chosen, 0], kind="stable")]
    return rng.permutation(by_label.reshape(2 * clients, -1)).reshape(clients, size)


def _two_labels(supply: Rows, clients: int, size: int, rng: np.random.Generator) -> Rows:
    """Draw label counts [client, label] for clients that each pick two labels."""
    present = np.flatnonzero(supply)
    mixes = np.zeros((clients, len(supply)))
    for mix in mixes:
        mix[rng.choice(present, min(2, len(present)), replace=False)] = 1
    counts = rng.multinomial(size, mixes / mixes.sum(axis=1, keepdims=True))
    demand = counts.sum(axis=0)
    if (demand > supply).any():
        label = (demand - supply).argmax()
        raise ShortageError(
            f"needs {demand[label]:,} records of one label, which has {supply[label]:,} "
            f"of the {supply.sum():,}"
        )
    return counts


def _dirichlet(
    supply: Rows, clients: int, size: int, alpha: float, rng: np.random.Generator
) -> Rows:
    """Draw label counts for Dirichlet mixes. Where a label runs out, others make up the size."""
    prior = supply / supply.sum()
    counts = np.zeros((clients, len(supply)), np.int64)
    left = supply.copy()
    for held in counts:
        mix = rng.dirichlet(alpha * len(prior) * prior)
        while missing := size - held.sum():
            # A small alpha gives exact zeros, and all that remains may be such labels.
            weights = (mix + 1e-12) * (left > 0)
            taken = np.minimum(rng.multinomial(missing, weights / weights.sum()), left)
            held += taken
            left -= taken
    return counts


def _deal(y: NDArray[Any], counts: Rows, rng: np.random.Generator) -> Rows:
    """Give each client random records, with the given label counts."""
    clients = np.arange(len(counts))
    rows = [
        rng.choice(np.flatnonzero(y == label), wanted.sum(), replace=False)
        for label, wanted in enumerate(counts.T)
    ]
    owner = np.concatenate([np.repeat(clients, wanted) for wanted in counts.T])
    return np.concatenate(rows)[np.argsort(owner, kind="stable")].reshape(len(counts), -1)
