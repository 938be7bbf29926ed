"""Semantic clients (Yuan et al. 2022): cluster each label, then match clusters across labels."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.data.cache import cached_array
from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.sampling.embeddings import embed, fingerprint
from fedcmi_flwr.study import seeds
from fedcmi_flwr.study.keys import PopulationKeys

METHOD = 1  # part of the cache key: raise it with any change that moves a record
KMEANS_STEPS = 20
MIXTURE_ROWS = 10_000

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Clusters:
    """One label's records in as many clusters as there are clients."""

    member: NDArray[np.int64]  # [records] each one's cluster
    means: Floats  # [clusters, dimensions]
    covariances: Floats | None = None  # [clusters, dimensions, dimensions]; None for identity


def semantic_clients(dataset: Dataset, population: PopulationKeys, seed: int) -> NDArray[np.int64]:
    """Return each record's client, by number. A client has one cluster of each label."""
    assert dataset.classes is not None  # the catalog refuses other tasks
    labels, counts = np.unique(dataset.y, return_counts=True)
    if counts.min() < population.pool:
        raise InputError(
            f"A semantic client takes a cluster of every class, but class "
            f"{dataset.classes[labels[counts.argmin()]]!r} has {counts.min():,} records for "
            f"population.pool = {population.pool} clients. Lower population.pool, or remove "
            "that class."
        )
    keys = (population.pool, population.dimensions, population.clustering, seed)
    key = (METHOD, dataset.hash, fingerprint(population.embedding), *keys)
    return cached_array("semantic", key, lambda: _partition(dataset, population, seed))


def _partition(dataset: Dataset, population: PopulationKeys, seed: int) -> NDArray[np.int64]:
    from scipy.optimize import linear_sum_assignment

    rng = seeds.generator(seed, seeds.Purpose.PARTITION)
    points = embed(dataset, population.embedding, population.dimensions, rng)
    cluster = equal_kmeans if population.clustering == "kmeans" else gaussian_mixture
    clients = np.empty(len(points), np.int64)
    owner = np.arange(population.pool)  # the client of each cluster of the label in hand
    previous = None
    # As in Yuan et al., labels come in random order and each is matched to the one before it.
    for label in rng.permutation(np.unique(dataset.y)):
        rows = np.flatnonzero(dataset.y == label)
        clusters = cluster(points[rows], population.pool, rng)
        if previous is not None:
            _, partner = linear_sum_assignment(divergences(previous, clusters).T)
            owner = owner[partner]
        clients[rows] = owner[clusters.member]
        previous = clusters
    return clients


def equal_kmeans(points: Floats, count: int, rng: np.random.Generator) -> Clusters:
    """Run Lloyd's algorithm with cluster sizes that differ by at most one."""
    from sklearn.cluster import kmeans_plusplus

    means, _ = kmeans_plusplus(points, count, random_state=int(rng.integers(2**32)))
    sizes = rng.permutation(np.bincount(np.arange(len(points)) % count))
    for _ in range(KMEANS_STEPS):
        member = _fill(_squared_distances(points, means), sizes)
        sums = np.zeros_like(means)
        np.add.at(sums, member, points)
        means = sums / sizes[:, None]
    return Clusters(member, means)


def _fill(distances: Floats, sizes: NDArray[Any]) -> NDArray[np.int64]:
    """Give each record the nearest cluster with room. Those with most to lose elsewhere go first.

    Every pass fills a cluster or places all records, so there are at most as many as clusters.
    """
    member = np.empty(len(distances), np.int64)
    waiting, room = np.arange(len(distances)), sizes.copy()
    while len(available := np.flatnonzero(room)) > 1:
        costs = distances[np.ix_(waiting, available)]
        wanted = available[costs.argmin(axis=1)]
        costs.partition(1, axis=1)
        queue = np.lexsort((costs[:, 0] - costs[:, 1], wanted))
        waiting, wanted = waiting[queue], wanted[queue]
        admitted = np.arange(len(wanted)) - np.searchsorted(wanted, wanted) < room[wanted]
        member[waiting[admitted]] = wanted[admitted]
        room -= np.bincount(wanted[admitted], minlength=len(room))
        waiting = waiting[~admitted]
    member[waiting] = room.argmax()
    return member


def gaussian_mixture(points: Floats, count: int, rng: np.random.Generator) -> Clusters:
    """Fit Yuan et al.'s mixture with full covariances. Its clusters differ in size."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    mixture = GaussianMixture(
        count, reg_covar=1e-4, tol=1e-3, max_iter=100, random_state=int(rng.integers(2**32))
    )
    with warnings.catch_warnings():
        # The recipe stops after 100 steps, converged or not.
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            mixture.fit(points[rng.permutation(len(points))[: max(MIXTURE_ROWS, count)]])
        except ValueError as error:
            raise InputError(
                "A Gaussian mixture cannot be fitted to this embedding. Lower "
                'population.dimensions, or set population.clustering = "kmeans".'
            ) from error
    return Clusters(mixture.predict(points), mixture.means_, mixture.covariances_)


def divergences(old: Clusters, new: Clusters) -> Floats:
    """Return KL(old cluster i ‖ new cluster j) at [i, j], taking each cluster for a Gaussian."""
    if old.covariances is None or new.covariances is None:
        return _squared_distances(old.means, new.means) / 2
    precisions = np.linalg.inv(new.covariances)
    trace = np.tensordot(old.covariances, precisions, axes=([1, 2], [1, 2]))
    shift = np.column_stack(
        [
            ((old.means - mean) @ precision * (old.means - mean)).sum(axis=1)
            for mean, precision in zip(new.means, precisions, strict=True)
        ]
    )
    volume = np.linalg.slogdet(new.covariances)[1] - np.linalg.slogdet(old.covariances)[1][:, None]
    return (trace + shift + volume - old.means.shape[1]) / 2


def _squared_distances(a: Floats, b: Floats) -> Floats:
    return (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
