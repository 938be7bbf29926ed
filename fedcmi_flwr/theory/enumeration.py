"""The exact distributions of a toy, and the information terms that follow from them.

Every learner treats clients alike, and a client's records alike. So the first record of the first
client stands for all, and the bits can be taken as 0: a supersample is then the training records
and a ghost of the same shape. Indices: s and t are a client's n records, y and z one, w a model.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from scipy.special import rel_entr, softmax

from fedcmi_flwr.analysis.information import NEGLIGIBLE, Floats, jensen_shannon
from fedcmi_flwr.theory.toys import Toy


@dataclass(frozen=True)
class Variable:
    """A random variable with finitely many values."""

    values: Floats
    probs: Floats

    @property
    def mean(self) -> float:
        possible = self.probs > 0  # an impossible value may be infinite
        return float(self.values[possible] @ self.probs[possible])

    def quantile(self, level: float) -> float:
        order = np.argsort(self.values, axis=None)
        mass = self.probs.ravel()[order].cumsum()
        return float(self.values.ravel()[order][np.searchsorted(mass, level * mass[-1] - 1e-12)])


@dataclass(frozen=True)
class Level:
    """The terms of one kind of bit: V for participation, or U for out of sample."""

    joint: Floats  # [w, inside record, outside record]
    info: Variable  # I(W; one bit), as a function of that bit's row of the supersample
    diff_info: float  # the mean of I(difference of the two losses; one bit) at a fixed row
    divergence: Variable  # KL(distribution of W || its average over all this level's bits)


@dataclass(frozen=True)
class Enumeration:
    """A toy's distributions, as arrays."""

    K: int
    n: int
    loss: Floats  # [w, z]
    meta: Floats  # [kind of client]
    kinds: Floats  # P(z | kind of client)
    datasets: Floats  # P(s | kind of client)
    posterior: Floats  # P(w | all the training records), with those flattened

    @classmethod
    def of(cls, toy: Toy) -> Self:
        meta, kinds = np.array(toy.meta_probs), np.array(toy.client_probs)
        kinds = kinds / kinds.sum(axis=1, keepdims=True)
        datasets = kinds
        for _ in range(toy.n - 1):
            datasets = (datasets[:, :, None] * kinds[:, None, :]).reshape(len(kinds), -1)
        loss = np.array(toy.loss_table)
        return cls(toy.K, toy.n, loss, meta / meta.sum(), kinds, datasets, _posterior(toy, loss))

    @property
    def population(self) -> Floats:
        """P(z)."""
        return self.meta @ self.kinds

    @property
    def training(self) -> Floats:
        """P(all the training records)."""
        return _power(self.meta @ self.datasets, self.K)

    def participation(self) -> Level:
        """Return the terms of V."""
        given, held_out = self._given_first_client(), self._with_same_client(self.kinds)
        client = held_out.sum(axis=1)
        diff_info = 0.0
        for y, z in np.ndindex(len(self.population), len(self.population)):
            difference = self._loss_difference(given, y, z)
            info = jensen_shannon(difference[:, None], difference)
            diff_info += float(held_out[:, y] @ info @ held_out[:, z])
        return Level(
            joint=np.einsum("sw,sy,z->wyz", given, held_out, self.population, optimize=True),
            info=Variable(jensen_shannon(given[:, None], given), np.outer(client, client)),
            diff_info=diff_info,
            divergence=self._divergence(len(client), self.K, np.outer(client, client)),
        )

    def out_of_sample(self) -> Level:
        """Return the terms of U."""
        models, records = self.loss.shape
        given, pairs = self._given_first_client(), self._with_same_client(self.datasets)
        # Axes: the first record, the others, the first record's ghost, the other ghosts.
        shape = (records, len(given) // records) * 2
        kept = _average_over_bits(given, records, self.n, start=1).reshape(records, -1, models)
        probs = pairs.reshape(shape).swapaxes(1, 2).reshape(records, records, -1)
        diff_info = 0.0
        for y, z in np.ndindex(records, records):
            difference = self._loss_difference(kept[[y, z]], y, z)
            diff_info += float(jensen_shannon(*difference) @ probs[y, z])
        return Level(
            joint=np.einsum("yrw,yzr->wyz", kept, probs),
            info=Variable(jensen_shannon(kept[:, None], kept), probs),
            diff_info=diff_info,
            divergence=self._divergence(records, self.K * self.n, pairs),
        )

    def one_training(self) -> tuple[Variable, Variable]:
        """Return the absolute total gap and the excess risk, over all training sets."""
        risk = self.loss @ self.population
        empirical = _totals(self.loss.T, self.K * self.n) / (self.K * self.n)
        gap = np.abs((self.posterior * (risk - empirical)).sum(axis=1))
        excess = self.posterior @ (risk - risk.min())
        return Variable(gap, self.training), Variable(excess, self.training)

    def _given_first_client(self) -> Floats:
        """Return P(w | s)."""
        others = _power(self.meta @ self.datasets, self.K - 1)
        return others @ self.posterior.reshape(-1, len(others), len(self.loss))

    def _with_same_client(self, more: Floats) -> Floats:
        """Return P(s, m) where one client gives both, from P(m | kind of client)."""
        return (self.datasets.T * self.meta) @ more

    def _loss_difference(self, posteriors: Floats, y: int, z: int) -> Floats:
        """Turn distributions of w, along the last axis, into those of loss(w, z) - loss(w, y)."""
        difference = np.round(self.loss[:, z] - self.loss[:, y], 12)
        order = np.argsort(difference)
        _, starts = np.unique(difference[order], return_index=True)
        return np.add.reduceat(posteriors[..., order], starts, axis=-1)

    def _divergence(self, choices: int, bits: int, row: Floats) -> Variable:
        """Return a level's KL. `row` is the distribution of one client's records and ghosts."""
        probs = _power(row, self.K)
        average = _average_over_bits(self.posterior, choices, bits).reshape(*probs.shape, -1)
        kl = rel_entr(self.posterior[:, None], average).sum(axis=-1)
        return Variable(np.where(kl < NEGLIGIBLE, 0.0, kl), probs)


def _posterior(toy: Toy, loss: Floats) -> Floats:
    """Return P(w | all the training records) under the toy's learner."""
    learner = toy.learner
    # Rounding makes sums of the same losses in another order tie.
    if learner.type == "vote":
        choice = np.round(_totals(loss.T, toy.n), 12).argmin(axis=1)
        cost = -_totals((choice[:, None] == np.arange(len(loss))).astype(float), toy.K)
    else:
        cost = np.round(_totals(loss.T, toy.K * toy.n), 12)
    regret = cost - cost.min(axis=1, keepdims=True)
    if learner.beta is not None:
        # Beyond this a probability underflows when it is averaged, which would make a KL infinite.
        with np.errstate(over="ignore"):
            return softmax(-np.minimum(learner.beta * regret, 500), axis=1)
    best = regret == 0
    if learner.ties == "first":
        best &= best.cumsum(axis=1) == 1
    return best / best.sum(axis=1, keepdims=True)


def _totals(rows: Floats, count: int) -> Floats:
    """Return the sum of every sequence of `count` rows, with the first of them changing slowest."""
    return reduce(lambda a, b: (a[:, None] + b).reshape(-1, rows.shape[1]), [rows] * count)


def _power(probs: Floats, count: int) -> Floats:
    """Return the distribution of `count` independent copies, in the order of `_totals`."""
    joint: Floats = np.ones((1,) * probs.ndim)
    for _ in range(count):
        joint = np.kron(joint, probs)
    return joint


def _average_over_bits(posterior: Floats, choices: int, bits: int, start: int = 0) -> Floats:
    """Turn P(w | items) into P(w | items, ghosts), if fair bits swap in ghosts from `start` on."""
    average = posterior.reshape((choices,) * bits + (1,) * bits + (-1,))
    for item in range(start, bits):
        average = (average + average.swapaxes(item, bits + item)) / 2
    return average
