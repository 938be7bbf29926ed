"""Who sits in a run, who takes part (V), and which records are trained on (U).

A run's clients have seats. In a supersample, pair i has seats 2i and 2i + 1, and a seat's records
are its n pairs, flattened. All of this follows from the seed, so the server and the clients agree
on it without sending it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.ledger.manifest import DesignFacts
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
FOLDS = 5  # of a client's records, and of a large pool's clients
ONE_AT_A_TIME = 10  # up to this many clients, each is a fold of its own


@dataclass(frozen=True)
class Seats:
    """One run's seats."""

    draw: int  # runs that share it have the same clients, records and initial weights
    clients: Integers  # each seat's position in the pool; without a pool, the seat itself
    sizes: Integers  # each seat's records, held-out ones included
    trained: Integers  # how many of them it would train on
    takes_part: Mask

    def __len__(self) -> int:
        return len(self.clients)


@dataclass(frozen=True)
class Sampler(ABC):
    """A design: who takes part in each run, with which records.

    Name a new one in SAMPLERS, in `design.kind`, and if it is one, in `design.is_supersample`.

    Example:
        class Halves(Split):
            def seats(self, pool, run):
                seats = super().seats(pool, run)
                return replace(seats, trained=seats.sizes // 2)  # as many as `selected` gives

            def selected(self, run, seat, size):
                return self._rng(Purpose.U, run, seat).permutation(size) < size // 2
    """

    study: Study
    facts: ClassVar[DesignFacts] = DesignFacts()  # all that analysis learns of it

    def runs(self, pool: PoolInfo | None) -> int:
        """The most runs that the study trains. Where each draw makes new clients, pool is None."""
        return self.study.design.most_runs

    def facts_for(self, pool: PoolInfo) -> DesignFacts:
        """The facts, with those that depend on the pool."""
        return self.facts

    def draw(self, run: int) -> int:
        """The draw that decides a run's clients and records. A node can work it out alone."""
        return run

    @abstractmethod
    def clients(self, pool_size: int, draw: int) -> Integers:
        """The clients of a pool that a draw seats."""

    @abstractmethod
    def seats(self, pool: PoolInfo, run: int) -> Seats:
        """What the server needs to know of a run."""

    @abstractmethod
    def records(self, available: int, draw: int, seat: int) -> Integers:
        """The positions, among its own records, that a pool's client brings to a draw."""

    @abstractmethod
    def selected(self, run: int, seat: int, size: int) -> Mask:
        """Which of a seat's records it trains on if it takes part: those that U selects."""

    def training_seats(self, seats: Seats, run: int, round_: int) -> Integers:
        """The seats that train in a round: all that take part, or `train.fraction` of them."""
        taking_part, fraction = np.flatnonzero(seats.takes_part), self.study.train.fraction
        if fraction == 1:
            return taking_part
        count = max(1, round(fraction * len(taking_part)))
        rng = self._rng(Purpose.FRACTION, run, round_)
        return np.sort(rng.choice(taking_part, count, replace=False))

    def _seated(self, pool: PoolInfo, draw: int) -> Integers:
        if pool.names:
            return self.clients(len(pool.names), draw)
        return np.arange(2 * self.study.population.clients)

    def _rng(self, purpose: Purpose, *position: int) -> np.random.Generator:
        return generator(self.study.seed, purpose, *position)


class Fresh(Sampler):
    """A supersample, with its own V and U, for each run."""

    def clients(self, pool_size: int, draw: int) -> Integers:
        count = 2 * self.study.population.clients  # their random order is what pairs them
        return self._rng(Purpose.CLIENTS, draw).choice(pool_size, count, replace=False)

    def seats(self, pool: PoolInfo, run: int) -> Seats:
        clients = self._seated(pool, self.draw(run))
        trained = np.full(len(clients), self.study.population.samples)
        return Seats(self.draw(run), clients, 2 * trained, trained, _one_of_each(self.v(run)))

    def records(self, available: int, draw: int, seat: int) -> Integers:
        count = 2 * self.study.population.samples
        return self._rng(Purpose.RECORDS, draw, seat).choice(available, count, replace=False)

    def selected(self, run: int, seat: int, size: int) -> Mask:
        return _one_of_each(self._rng(Purpose.U, run, seat).integers(2, size=size // 2))

    def v(self, run: int) -> Integers:
        """Which client of each pair takes part."""
        return self._rng(Purpose.V, run).integers(2, size=self.study.population.clients)


class Mirror(Fresh):
    """Each draw and U, trained with V and with 1 - V."""

    facts = DesignFacts(paired=True)

    def draw(self, run: int) -> int:
        return run // 2

    def selected(self, run: int, seat: int, size: int) -> Mask:
        return super().selected(self.draw(run), seat, size)

    def v(self, run: int) -> Integers:
        return super().v(self.draw(run)) ^ run % 2


class Paper(Fresh):
    """Few draws with one V each, and many U."""

    facts = DesignFacts(repeats=True)

    def runs(self, pool: PoolInfo | None) -> int:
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


class Split(Sampler):
    """All clients with all their records, of which a share of each is held out."""

    facts = DesignFacts(supersample=False, unit="run")

    def clients(self, pool_size: int, draw: int) -> Integers:
        return np.arange(pool_size)

    def seats(self, pool: PoolInfo, run: int) -> Seats:
        design, clients = self.study.design, self._seated(pool, run)
        sizes = np.array(pool.sizes or [2 * self.study.population.samples] * len(clients))
        trained = np.array([size - _share(design.holdout, size) for size in sizes])
        return Seats(run, clients, sizes, trained, ~self._unseen(len(clients), run))

    def _unseen(self, clients: int, run: int) -> Mask:
        """Return the seats that are unseen. They go in rotation, in a new order for each cycle."""
        count = _share(self.study.design.unseen, clients)
        cycle, turn = divmod(run, math.ceil(clients / count))
        order = self._rng(Purpose.V, cycle).permutation(clients)
        return (order - turn * count) % clients < count

    def records(self, available: int, draw: int, seat: int) -> Integers:
        return np.arange(available)

    def selected(self, run: int, seat: int, size: int) -> Mask:
        held_out = _share(self.study.design.holdout, size)
        return self._rng(Purpose.U, run, seat).permutation(size) >= held_out


class Crossval(Split):
    """Blocks of runs, in which each fold of clients is unseen while each fold of records is held
    out in turn.

    The records are dealt anew for each fold of clients. So a node needs only the run's number, and
    not the pool's size, to know which of them to train on.
    """

    facts = DesignFacts(supersample=False)

    def runs(self, pool: PoolInfo | None) -> int:
        assert pool
        return self.study.design.blocks * self.facts_for(pool).block

    def facts_for(self, pool: PoolInfo) -> DesignFacts:
        clients = len(pool.names)
        return replace(self.facts, block=FOLDS * (clients if clients <= ONE_AT_A_TIME else FOLDS))

    def draw(self, run: int) -> int:
        return 0  # every block has the same clients and records

    def seats(self, pool: PoolInfo, run: int) -> Seats:
        runs, sizes = self.facts_for(pool).block, np.array(pool.sizes)
        block, unseen = run // runs, run % runs // FOLDS
        seats = np.arange(len(sizes))
        fold = self._rng(Purpose.V, block).permutation(len(seats)) % (runs // FOLDS)
        held_out = sizes // FOLDS + ((run + seats) % FOLDS < sizes % FOLDS)
        return Seats(block, seats, sizes, sizes - held_out, fold != unseen)

    def selected(self, run: int, seat: int, size: int) -> Mask:
        # Seats start at different folds, or the last folds would be empty at all small clients.
        fold = self._rng(Purpose.U, run // FOLDS, seat).permutation(size) % FOLDS
        return fold != (run + seat) % FOLDS


class Everything(Split):
    """Every client trains on every record. It measures nothing, and only `fedcmi fit` uses it."""

    def seats(self, pool: PoolInfo, run: int) -> Seats:
        seats = super().seats(pool, run)
        return replace(seats, trained=seats.sizes, takes_part=np.ones(len(seats), bool))

    def selected(self, run: int, seat: int, size: int) -> Mask:
        return np.ones(size, bool)


SAMPLERS: dict[str, type[Sampler]] = {
    "fresh": Fresh,
    "mirror": Mirror,
    "paper": Paper,
    "audit": Audit,
    "split": Split,
    "crossval": Crossval,
    "all": Everything,
}


def sampler(study: Study) -> Sampler:
    return SAMPLERS[study.design.kind](study)


def _one_of_each(bits: Integers) -> Mask:
    return (bits[:, None] == np.arange(2)).ravel()


def _share(share: float, total: int) -> int:
    """That share of `total`, leaving at least one on each side."""
    return min(max(round(share * total), 1), total - 1)
