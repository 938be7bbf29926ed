"""Builds each point's population, reading and scaling the data once for all that share it."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from fedcmi_flwr.data.dataset import Dataset
from fedcmi_flwr.data.pool_info import Scaling
from fedcmi_flwr.data.scaling import is_standardized, known_values, standardize, undeclared
from fedcmi_flwr.data.sources import load_dataset
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import in_memory
from fedcmi_flwr.sampling.partitions import Rows, rows_by_client
from fedcmi_flwr.sampling.pilot import in_part
from fedcmi_flwr.sampling.populations import Pool, Population, Synthetic, least_records
from fedcmi_flwr.study.data_keys import FROM_PYTHON, DataKeys
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator

# Scaling is fitted on one record in ten, kept out of every draw, if that makes enough of them.
SET_ASIDE_EVERY, SET_ASIDE_LEAST = 10, 30
FEWEST_KNOWN = 10  # of a column's values among them, when some are missing
NO_ROWS: Rows = np.empty(0, np.int64)


class Catalog:
    """The populations of a simulation, where one process can read everything."""

    def __init__(self, given: Mapping[str, Dataset] | None = None) -> None:
        """Start empty. `given` is a job's data from Python."""
        self._given = given or {}
        self._datasets: dict[tuple[str, bytes | None], Dataset] = {}
        self._populations: dict[str, Population] = {}

    def population(self, study: Study) -> Population:
        """Return a point's population, which is built the first time."""
        key = _key(study)
        if key not in self._populations:
            with in_memory("data.source: the data", "Use fewer or smaller records."):
                self._populations[key] = self._build(study)
        return self._populations[key]

    def keep(self, studies: Sequence[Study]) -> None:
        """Forget what these studies do not use, or a sweep would keep a table for each point."""
        keys, files = set(map(_key, studies)), {study.data.model_dump_json() for study in studies}
        self._populations = {key: self._populations[key] for key in keys & self._populations.keys()}
        used = {population.dataset for population in self._populations.values()}
        self._datasets = {
            (file, fit_on): dataset
            for (file, fit_on), dataset in self._datasets.items()
            if dataset in used or (file in files and fit_on is None)
        }

    def _build(self, study: Study) -> Population:
        raw = self._dataset(study, None)
        check_scaling(study, raw)
        partition = study.population.partition
        _check_partition(partition, raw)
        everything = np.arange(len(raw.y))
        groups = _by_client(raw.client, study) if partition == "natural" else {"": everything}
        scaling, aside = _plan_scaling(study, raw, groups)
        fit_on = everything if scaling == "whole-file" else aside
        dataset = raw if scaling == "none" else self._dataset(study, fit_on)
        if partition == "semantic":
            from fedcmi_flwr.sampling.semantic import semantic_clients

            groups = _by_client(semantic_clients(dataset, study.population, study.seed), study)
        usable = ~np.isin(everything, aside)
        groups = {name: rows[usable[rows]] for name, rows in groups.items()}
        if study.population.is_pool:
            clients = dict(compress(groups.items(), in_part(study, len(groups))))
            return Pool(study, dataset, scaling, clients)
        rows = np.flatnonzero(usable & in_part(study, len(usable)))
        return Synthetic(study, dataset, scaling, rows)

    def _dataset(self, study: Study, fit_on: Rows | None) -> Dataset:
        key = (study.data.model_dump_json(), None if fit_on is None else fit_on.tobytes())
        if key not in self._datasets:
            self._datasets[key] = (
                self._load(study.data)
                if fit_on is None
                else standardize(self._dataset(study, None), study.data, fit_on)
            )
        return self._datasets[key]

    def _load(self, data: DataKeys) -> Dataset:
        if data.source not in FROM_PYTHON:
            return load_dataset(data)
        if (dataset := self._given.get(data.model_dump_json())) is None:
            raise InputError(f"data.source: {data.source} was given from Python, and is not kept.")
        return dataset


def _key(study: Study) -> str:
    return study.model_dump_json(include={"seed", "data", "population", "design"})


def _check_partition(partition: str, dataset: Dataset) -> None:
    # Shards only sort by the label, which a regression's allows too.
    tasks = ("classes", "regression") if partition == "shards" else ("classes",)
    if partition not in ("natural", "iid") and dataset.task not in tasks:
        raise InputError(
            f"population.partition: {partition} needs classes, not {dataset.task} data. Use "
            '"iid", or "natural" with clients of your own.'
        )


def check_scaling(study: Study, dataset: Dataset) -> None:
    """Refuse a data.scaling that would have no effect."""
    if study.data.scaling and not is_standardized(dataset, study.data):
        raise InputError(
            "data.scaling is for the columns of a table, with data.standardize = true or "
            "missing values that are filled in"
        )


def _by_client(owner: np.ndarray | None, study: Study) -> dict[str, Rows]:
    if owner is None:
        raise InputError(
            f"population.partition is natural, but {study.data.source} names no clients. Set "
            "data.client, or choose a partition that makes clients, such as iid or shards."
        )
    return {str(name): rows for name, rows in rows_by_client(owner).items()}


def _plan_scaling(study: Study, dataset: Dataset, groups: dict[str, Rows]) -> tuple[Scaling, Rows]:
    """Return how a table is scaled and filled in, and the records set aside to fit that."""
    if not is_standardized(dataset, study.data):
        return "none", NO_ROWS
    if not (fitted := undeclared(dataset, study.data)):
        return "declared", NO_ROWS
    population = study.population
    if population.partition == "semantic" or (
        population.is_pool and not study.design.is_supersample
    ):
        return "whole-file", NO_ROWS  # these use every record
    in_a_draw = 4 * population.clients * population.samples
    needed = least_records(study) if population.is_pool else in_a_draw
    rng = generator(study.seed, Purpose.SCALING)
    aside = []
    for rows in groups.values():
        spare = len(rows) - needed if len(rows) >= needed else len(rows)
        aside.append(rng.choice(rows, min(len(rows) // SET_ASIDE_EVERY, spare), replace=False))
    rows = np.sort(np.concatenate(aside))
    known = min(len(known_values(dataset, name, rows)) for name in fitted)
    enough = len(rows) >= SET_ASIDE_LEAST and known >= FEWEST_KNOWN
    return ("set-aside", rows) if enough else ("whole-file", NO_ROWS)
