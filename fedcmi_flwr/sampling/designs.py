"""Designs: which clients a run has, which of them take part (V), and with which records (U).

A *seat* is a client's position within one run. In a supersample, pair i has seats 2i and 2i + 1,
and a seat's records are its n pairs, flattened. Everything here follows from the study's seed,
except that a real node draws its U from a secret of its own.

To add a design, subclass one below, list it in DESIGNS, and add it to `kind` in `study/keys.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.ledger.manifest import DesignFacts
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
FOLDS = 5  # of a client's records, and of a large pool's clients
LEAVE_ONE_OUT = 10  # up to this many clients, each is a fold by itself


class Pool(Protocol):
    """Fixed clients. Both sequences are empty where each draw makes new ones."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def sizes(self) -> Sequence[int]: ...

    @property
    def minimums(self) -> Sequence[int]:
        """Each real node's `min-records`. It is empty in a simulation."""


@dataclass(frozen=True)
class Assignment:
    """The clients of one run. Each array has an entry for each seat."""

    run: int
    draw: int  # runs that share it have the same clients, records and initial weights
    clients: Integers  # positions in the pool; without a pool, the seats themselves
    sizes: Integers  # numbers of records, held-out ones included
    trained: Integers  # how many of those U selects
    takes_part: Mask  # V

    def __len__(self) -> int:
        return len(self.clients)


@dataclass(frozen=True)
class Design(ABC):
    """Who takes part in each run of a study, and with which records."""

    study: Study
    facts: ClassVar[DesignFacts] = DesignFacts()  # all that analysis learns of it

    @abstractmethod
    def assign(self, pool: Pool, run: int) -> Assignment:
        """Return a run's clients, V, and its draw, which is the independent unit."""

    @abstractmethod
    def split(self, seed: int, run: int, seat: int, size: int, least: int = 1) -> Mask:
        """Return U: which of a client's records it trains on, if it takes part.

        Args:
            seed: The study's, or a real node's secret. The count of selected records does not
                depend on it, so `assign` is right for any seed.
            run: The run's number.
            seat: The client's position in the run.
            size: How many records it has in the run.
            least: A real node's `min-records`. It holds out at least so many, or none.
        """

    def runs(self, pool: Pool | None) -> int:
        """Return the most runs that the study trains. Clients that are drawn anew have no pool."""
        return self.study.design.most_runs

    def facts_for(self, pool: Pool) -> DesignFacts:
        """Return the facts, with those that depend on the pool."""
        return self.facts

    def draw(self, run: int) -> int:
        """Return the draw that decides a run's clients and records, without knowing the pool."""
        return run

    def clients(self, pool_size: int, draw: int) -> Integers:
        """Return the clients that a draw takes from a pool."""
        return np.arange(pool_size)

    def records(self, available: int, draw: int, seat: int) -> Integers:
        """Return the positions, among its records, that a pool's client brings to a draw."""
        return np.arange(available)

    def _clients_of(self, pool: Pool, draw: int) -> Integers:
        if pool.names:
            return self.clients(len(pool.names), draw)
        return np.arange(2 * self.study.population.clients)

    def _rng(self, purpose: Purpose, *position: int) -> np.random.Generator:
        return generator(self.study.seed, purpose, *position)


class Fresh(Design):
    """A new supersample, V and U for each run."""

    def assign(self, pool: Pool, run: int) -> Assignment:
        draw = self.draw(run)
        clients = self._clients_of(pool, draw)
        trained = np.full(len(clients), self.study.population.samples)
        return Assignment(run, draw, clients, 2 * trained, trained, _one_of_each(self.v(run)))

    def split(self, seed: int, run: int, seat: int, size: int, least: int = 1) -> Mask:
        return _one_of_each(generator(seed, Purpose.U, run, seat).integers(2, size=size // 2))

    def v(self, run: int) -> Integers:
        """Return which client of each pair takes part."""
        return self._rng(Purpose.V, run).integers(2, size=self.study.population.clients)

    def clients(self, pool_size: int, draw: int) -> Integers:
        count = 2 * self.study.population.clients  # their random order is what pairs them
        return self._rng(Purpose.CLIENTS, draw).choice(pool_size, count, replace=False)

    def records(self, available: int, draw: int, seat: int) -> Integers:
        count = 2 * self.study.population.samples
        return self._rng(Purpose.RECORDS, draw, seat).choice(available, count, replace=False)


class Mirror(Fresh):
    """Each draw and U, trained with V and with 1 - V."""

    facts = DesignFacts(paired=True)

    def draw(self, run: int) -> int:
        return run // 2

    def split(self, seed: int, run: int, seat: int, size: int, least: int = 1) -> Mask:
        return super().split(seed, self.draw(run), seat, size)

    def v(self, run: int) -> Integers:
        return super().v(self.draw(run)) ^ run % 2


class Paper(Fresh):
    """Few draws with one V each, and many U."""

    facts = DesignFacts(repeats=True)

    def runs(self, pool: Pool | None) -> int:
        return self.study.design.draws * self.study.design.repeats

    def draw(self, run: int) -> int:
        return run // self.study.design.repeats

    def v(self, run: int) -> Integers:
        return super().v(self.draw(run))


class Audit(Fresh):
    """One draw. Given that draw, its runs are independent."""

    facts = DesignFacts(unit="run", audit=True)

    def draw(self, run: int) -> int:
        return 0


class Split(Design):
    """All clients with all their records, of which a share of each is held out."""

    facts = DesignFacts(supersample=False, unit="run")

    def assign(self, pool: Pool, run: int) -> Assignment:
        clients = self._clients_of(pool, run)
        sizes = np.array(pool.sizes or [2 * self.study.population.samples] * len(clients))
        trained = sizes - list(map(self._held_out, sizes, pool.minimums or repeat(1)))
        return Assignment(run, run, clients, sizes, trained, ~self._unseen(len(clients), run))

    def split(self, seed: int, run: int, seat: int, size: int, least: int = 1) -> Mask:
        return generator(seed, Purpose.U, run, seat).permutation(size) >= self._held_out(
            size, least
        )

    def _held_out(self, size: int, least: int) -> int:
        if size < 2 * least:
            return 0
        return min(max(_share(self.study.design.holdout, size), least), size - least)

    def _unseen(self, clients: int, run: int) -> Mask:
        """Return the seats that are unseen. They go in rotation, in a new order for each cycle."""
        count = _share(self.study.design.unseen, clients)
        cycle, turn = divmod(run, math.ceil(clients / count))
        order = self._rng(Purpose.V, cycle).permutation(clients)
        return (order - turn * count) % clients < count


class Crossval(Design):
    """Blocks of runs. In each, every fold of clients is unseen while every fold of records is held
    out in turn.

    The records are dealt anew for each fold of clients. So a node needs only the run's number, and
    not the pool's size, to know which of them to train on.
    """

    facts = DesignFacts(supersample=False)
    record_folds: ClassVar[int] = FOLDS

    def assign(self, pool: Pool, run: int) -> Assignment:
        folds, runs, sizes = self.record_folds, self.facts_for(pool).block, np.array(pool.sizes)
        block, unseen = run // runs, run % runs // folds
        seats = np.arange(len(sizes))
        fold = self._rng(Purpose.V, block).permutation(len(seats)) % (runs // folds)
        turn, dealt = (run + seats) % folds, self._folds(sizes, np.array(pool.minimums or 1))
        held_out = np.where(
            (turn < dealt) & (dealt > 1), sizes // dealt + (turn < sizes % dealt), 0
        )
        return Assignment(run, block, seats, sizes, sizes - held_out, fold != unseen)

    def split(self, seed: int, run: int, seat: int, size: int, least: int = 1) -> Mask:
        # Seats start at different folds, or the last folds would be empty at all small clients.
        folds, dealt = self.record_folds, self._folds(size, least)
        fold = generator(seed, Purpose.U, run // folds, seat).permutation(size) % dealt
        return (fold != (run + seat) % folds) | (dealt == 1)

    def _folds(self, size: Integers | int, least: Integers | int) -> Integers:
        """Return how many folds a client's records make. A small real node has fewer, or one."""
        return np.clip(size // least, 1, self.record_folds)

    def runs(self, pool: Pool | None) -> int:
        assert pool
        return self.study.design.blocks * self.facts_for(pool).block

    def facts_for(self, pool: Pool) -> DesignFacts:
        client_folds = len(pool.names) if len(pool.names) <= LEAVE_ONE_OUT else FOLDS
        return replace(self.facts, block=self.record_folds * client_folds)

    def draw(self, run: int) -> int:
        return 0  # every block has the same clients and records


class Everything(Split):
    """Every client trains on every record. It measures nothing, and only `fedcmi fit` uses it."""

    def assign(self, pool: Pool, run: int) -> Assignment:
        usual = super().assign(pool, run)
        return replace(usual, trained=usual.sizes, takes_part=np.ones(len(usual), bool))

    def split(self, seed: int, run: int, seat: int, size: int, least: int = 1) -> Mask:
        return np.ones(size, bool)


DESIGNS: dict[str, type[Design]] = {
    "fresh": Fresh,
    "mirror": Mirror,
    "paper": Paper,
    "audit": Audit,
    "split": Split,
    "crossval": Crossval,
    "all": Everything,
}


def design_of(study: Study) -> Design:
    """Return the design that `design.kind` names."""
    return DESIGNS[study.design.kind](study)


def _one_of_each(bits: Integers) -> Mask:
    return (bits[:, None] == np.arange(2)).ravel()


def _share(share: float, total: int) -> int:
    """Return that share of `total`, leaving at least one on each side."""
    return min(max(round(share * total), 1), total - 1)
