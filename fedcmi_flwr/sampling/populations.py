"""The clients' side of a population: it turns (draw, seat) into records."""

import sys
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedcmi_flwr.data.dataset import Dataset, Grouping, Schema
from fedcmi_flwr.data.pool_info import PoolInfo, Scaling
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.remarks import Remark
from fedcmi_flwr.sampling.designs import Mask, design_of
from fedcmi_flwr.sampling.partitions import Rows, ShortageError, partition
from fedcmi_flwr.sampling.pilot import describe_part
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator

FEW_CLIENTS = 30
EVERYTHING = 'design.kind = "crossval" uses every client and every record'


@dataclass(frozen=True, eq=False)
class Population(ABC):
    """A study's clients and their records."""

    study: Study
    dataset: Dataset
    scaling: Scaling

    @abstractmethod
    def records(self, draw: int, seats: Iterable[int]) -> list[Rows]:
        """Return each seat's rows of the data set."""

    @property
    @abstractmethod
    def pool_info(self) -> PoolInfo:
        """What the server may know. Raises InputError if the study's draws do not all fit."""

    @property
    def client_rows(self) -> list[Rows]:
        """The records of each fixed client. Where each draw makes new ones, all are one group."""
        return [np.arange(len(self.dataset.y))]

    @property
    def groups(self) -> dict[str, Grouping]:
        """What results are also given by. An audit's are also by class."""
        dataset, groups = self.dataset, dict(self.dataset.groups)
        if dataset.classes and design_of(self.study).facts.audit:
            return {"class": Grouping(dataset.classes, dataset.y)} | groups
        return groups

    @property
    def data_hash(self) -> str:
        return self.dataset.hash

    def selected(self, run: int, seat: int, size: int) -> Mask:
        """Return U for a seat that has so many records."""
        return design_of(self.study).split(self.study.seed, run, seat, size)

    def name_of(self, run: int, seat: int) -> str:
        """Return the name of a run's client. One that a draw makes is named by its seat."""
        return str(seat)

    def _bare_info(self) -> PoolInfo:
        dataset = self.dataset
        return PoolInfo(
            Schema.of(dataset),
            self.data_hash,
            "pool",
            self.scaling,
            warnings=dataset.warnings,
            missing=dataset.missing,
            label=dataset.label,
            groups=tuple((name, names) for name, (names, _) in self.groups.items()),
        )


@dataclass(frozen=True, eq=False)
class Synthetic(Population):
    """New clients in every draw, made by a partition."""

    rows: Rows  # those that draws may use

    def records(self, draw: int, seats: Iterable[int]) -> list[Rows]:
        rows = self._draw(draw)
        return [rows[seat] for seat in seats]

    @cached_property
    def pool_info(self) -> PoolInfo:
        population = self.study.population
        try:
            ran_out = [self._exhausts_a_label(self._draw(draw)) for draw in self._draws]
        except ShortageError as shortage:
            raise InputError(
                f"too little data: population.clients = {population.clients} with "
                f"population.samples = {population.samples} {shortage}. {self._what_fits()}"
                + describe_part(self.study)
            ) from None
        is_dependent = population.partition == "shards" or any(ran_out)
        return replace(self._bare_info(), sampling="dependent" if is_dependent else "independent")

    @property
    def _draws(self) -> range:
        design = design_of(self.study)
        return range(design.draw(design.runs(None) - 1) + 1)

    def _draw(self, draw: int, **sizes: int) -> Rows:
        population = self.study.population.model_copy(update=sizes)
        rng = generator(self.study.seed, Purpose.RECORDS, draw)
        return self.rows[partition(self.dataset.y[self.rows], population, rng)]

    def _exhausts_a_label(self, draw: Rows) -> bool:
        if self.study.population.partition != "dirichlet":
            return False
        supply = np.bincount(self.dataset.y[self.rows])
        used = np.bincount(self.dataset.y[draw.ravel()], minlength=len(supply))
        return bool(((used == supply) & (supply > 0)).any())

    def _what_fits(self) -> str:
        def fits(clients: int, samples: int) -> bool:
            if self.study.population.partition != "classes":  # only there can a label run out
                return 4 * clients * samples <= len(self.rows)
            try:
                for draw in self._draws:
                    self._draw(draw, clients=clients, samples=samples)
            except ShortageError:
                return False
            return True

        return what_fits(self.study.population.clients, self.study.population.samples, fits)


@dataclass(frozen=True, eq=False)
class Pool(Population):
    """Fixed clients, from a client column or from clusters."""

    clients: dict[str, Rows]  # all of them, also those that are too small

    @cached_property
    def _eligible(self) -> dict[str, Rows]:
        least = least_records(self.study)
        return {name: rows for name, rows in self.clients.items() if len(rows) >= least}

    @property
    def client_rows(self) -> list[Rows]:
        return list(self._eligible.values())

    def records(self, draw: int, seats: Iterable[int]) -> list[Rows]:
        pool, design = self.client_rows, design_of(self.study)
        seated = design.clients(len(pool), draw)
        by_seat = {seat: pool[seated[seat]] for seat in seats}
        return [rows[design.records(len(rows), draw, seat)] for seat, rows in by_seat.items()]

    def name_of(self, run: int, seat: int) -> str:
        draw = design_of(self.study).draw(run)
        if draw not in self._seated:
            self._seated.clear()
            self._seated[draw] = design_of(self.study).clients(len(self._eligible), draw)
        return self.pool_info.names[self._seated[draw][seat]]

    @cached_property
    def _seated(self) -> dict[int, Rows]:
        """The clients of the latest draw whose names were asked for."""
        return {}

    @cached_property
    def pool_info(self) -> PoolInfo:
        eligible, sizes = self._eligible, [len(rows) for rows in self.clients.values()]
        check_pool(self.study, sizes)
        return replace(
            self._bare_info(),
            sampling="independent" if self.study.population.independent else "pool",
            names=tuple(eligible),
            sizes=tuple(len(rows) for rows in eligible.values()),
            events=tuple(events_in(self.dataset, rows) for rows in eligible.values()),
            left_out=tuple(name for name in self.clients if name not in eligible),
            warnings=(*self.dataset.warnings, *drops_most(self.study, sizes)),
        )


def events_in(dataset: Dataset, rows: Rows | slice, least: int = 0) -> int | None:
    """Count the records of the second of two classes, unless either class has under `least`."""
    if len(dataset.classes or ()) != 2:
        return None
    counts = np.bincount(dataset.y[rows], minlength=2)
    return int(counts[1]) if counts.min() >= least else None


def least_clients(study: Study) -> int:
    """Return how many clients a pool needs."""
    return 2 * study.population.clients if study.design.is_supersample else 2


def least_records(study: Study) -> int:
    """Return how many records a pool's client needs to be drawn."""
    needed = 2 * study.population.samples if study.design.is_supersample else 2
    return max(needed, study.population.min_records or 0)


def check_pool(study: Study, client_sizes: Sequence[int]) -> None:
    """Refuse a pool that has too few clients of the study's size, and say which sizes fit."""
    sizes, population = np.array(client_sizes), study.population
    needed, least = least_clients(study), least_records(study)
    if (eligible := (sizes >= least).sum()) >= needed:
        return
    sentences = [
        f"too little data: the design needs {needed} clients with {least} records each. There are "
        f"{sum(client_sizes):,} records, and {eligible} of {len(sizes)} have that many."
    ]
    floor = population.min_records or 0
    if study.design.is_supersample:

        def fits(clients: int, samples: int) -> bool:
            return bool((sizes >= max(2 * samples, floor)).sum() >= 2 * clients)

        sentences.append(what_fits(population.clients, population.samples, fits))
        if fits(1, 1):
            sentences.append(f"Or {EVERYTHING}, and gives no bounds.")
    if (sizes >= floor).sum() < needed <= len(sizes):
        sentences.append(f"A lower population.min_records than {floor} admits more clients.")
    raise InputError(" ".join(sentences) + describe_part(study))


def drops_most(study: Study, sizes: Sequence[int]) -> Iterator[Remark]:
    """Remark if a supersample leaves out most of a pool whose clients have these sizes.

    Drawing a few of many clients is what a supersample is for, and gets no remark.
    """
    if not study.design.is_supersample:
        return
    least, seated = least_records(study), least_clients(study)
    kept, used = [size for size in sizes if size >= least], 2 * study.population.samples * seated
    if 2 * len(kept) < len(sizes) or 2 * sum(kept) < sum(sizes):
        yield Remark(
            "small-clients",
            f"Only {len(kept):,} of {len(sizes):,} clients, with {sum(kept):,} of {sum(sizes):,} "
            f"records, are large enough to be drawn, and the results describe those. "
            f"{EVERYTHING}.",
        )
    elif 2 * used < sum(sizes) and len(kept) < max(FEW_CLIENTS, 2 * seated):
        yield Remark(
            "few-records-used",
            f"A run uses {used:,} of the pool's {sum(sizes):,} records, and trains on "
            f"{used // 4:,}. A model trained on all of them may differ: {EVERYTHING}.",
        )


def what_fits(clients: int, samples: int, fits: Callable[[int, int], bool]) -> str:
    """Advise on the nearest sizes that fit: fewer clients, fewer samples, or else fewer of both."""

    def largest(limit: int, works: Callable[[int], bool]) -> int:
        sizes = range(1, min(limit + 1, sys.maxsize))
        return bisect_left(sizes, True, key=lambda size: not works(size))

    options = [
        (largest(clients, lambda k: fits(k, samples)), samples),
        (clients, largest(samples, lambda n: fits(clients, n))),
    ]
    both = largest(min(clients, samples), lambda size: fits(size, size))
    usable = [option for option in dict.fromkeys(options) if all(option)] or [(both, both)]
    if not all(usable[0]):
        return "No sizes fit."
    return "These fit: " + ", or ".join(f"clients = {k} and samples = {n}" for k, n in usable) + "."
