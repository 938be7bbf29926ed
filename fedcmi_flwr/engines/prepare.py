"""Everything that can be checked and written down before the first round."""

import math
import platform
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import numpy as np

from fedcmi_flwr import __version__
from fedcmi_flwr.data.catalog import Catalog
from fedcmi_flwr.data.census import Census
from fedcmi_flwr.data.designs import roster, training_seats
from fedcmi_flwr.data.populations import Population
from fedcmi_flwr.engines.accounting import account
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.job import Job
from fedcmi_flwr.ledger import Facts, Manifest, PointEntry
from fedcmi_flwr.models.check import check_fit
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.models.state import State
from fedcmi_flwr.outline import flatten
from fedcmi_flwr.strategies.foreign import make_strategy
from fedcmi_flwr.study import Point, Study
from fedcmi_flwr.user_code import file_digest

PREVIEW_CLIENTS, PREVIEW_RECORDS = 16, 8
MAX_RUNS = 100_000
# A run's weights are held by the server, its messages, Ray's store and the node, on both ways.
COPIES = 10


@dataclass(frozen=True)
class Plan:
    job: Job
    censuses: list[Census]
    manifest: Manifest
    run_bytes: list[int]  # for each point, the memory that one of its runs takes in a stack


def prepare(job: Job, catalog: Catalog) -> Plan:
    """The plan of a simulation. It builds every draw, so too little data shows now."""
    for study in job.studies:
        if study.design.total_runs > MAX_RUNS:
            raise InputError(f"design.runs: a point has at most {MAX_RUNS:,} runs")
    populations = [catalog.population(study) for study in job.studies]
    plan = plan_for(job, [population.census for population in populations])
    points = [
        replace(entry, facts=replace(entry.facts, preview=_preview(population)))
        for entry, population in zip(plan.manifest.points, populations, strict=True)
    ]
    return replace(plan, manifest=replace(plan.manifest, points=points))


def plan_for(job: Job, censuses: list[Census]) -> Plan:
    """The plan from what the server knows, which is all that it has with real nodes."""
    entries, run_bytes = [], []
    for point, census in zip(job.outline.points, censuses, strict=True):
        entry, size = _check_point(job, point, census)
        if size > job.options.memory * 2**30:
            raise InputError(
                f"--memory: one run needs about {size / 2**30:.3g} GiB, "
                f"and the budget is {job.options.memory:.3g} GiB"
            )
        entries.append(entry)
        run_bytes.append(size)
    versions = {"fedcmi": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("flwr", "torch", "numpy")}
    panels = [panel.model_dump() for panel in job.outline.panels]
    return Plan(job, censuses, Manifest(job.outline.name, entries, panels, versions), run_bytes)


def _check_point(job: Job, point: Point, census: Census) -> tuple[PointEntry, int]:
    study, schema = point.study, census.schema
    seats = roster(study, census, 0)
    training = len(training_seats(study, seats, 0, 1))
    model = build_model(study, schema, job.code)
    weights = State(model).read().numel()
    batch = math.inf if study.train.batch_size == "full" else study.train.batch_size
    check_fit(model, study.model.name, schema, int(min(batch, seats.trained.min())))
    if study.strategy.name != "fedavg":
        make_strategy(study, job.code, training)

    losses = schema.losses
    if study.evaluate.loss_range:
        losses[list(losses)[-1]] = [*study.evaluate.loss_range]
    semantic = study.population.partition == "semantic"
    facts = Facts(
        data_hash=census.data_hash,
        losses=losses,
        sampling=census.sampling,
        pool=list(census.names) or None,
        left_out=list(census.left_out),
        scaling=census.scaling,
        features=list(schema.features),
        classes=None if schema.classes is None else list(schema.classes),
        embedding=study.population.embedding if semantic else None,
        privacy=account(study, model),
        warnings=list(census.warnings),
    )
    keys = study.model_dump()
    if job.options.superlink:
        keys["data"]["source"] = "the nodes' own files"
    entry = PointEntry(
        point.settings,
        keys,
        _identity(job, study, census),
        study.design.total_runs,
        facts,
    )

    one_each = study.strategy.name != "fedavg" or study.privacy.level == "client"
    vectors = len(seats.sizes) if job.options.superlink else training if one_each else 1
    per_record = 64 + 16 * len(study.evaluated_rounds)
    copies = COPIES + 4 * (vectors - 1)
    return entry, 4 * weights * copies + per_record * int(seats.sizes.sum())


def _identity(job: Job, study: Study, census: Census) -> dict[str, Any]:
    """What makes it this study: no run count, and hashes in place of paths.

    Keys at their defaults are left out, so that a key added later does not disown old ledgers.
    """
    keys = dict(flatten(study.model_dump(exclude_defaults=True)))
    reading = ("source", "root", "separator", "decimal", "header_row", "encoding")
    for key in (*(f"data.{key}" for key in reading), "design.runs", "design.draws"):
        keys.pop(key, None)
    for declaration in ("evaluate.loss_range", "population.independent"):  # they change no loss
        keys.pop(declaration, None)
    for key in ("model.name", "strategy.name"):
        if keys.get(key) in job.code:
            keys[key] = f"{keys[key].rpartition(':')[2]} in code {job.code[keys[key]].digest}"
    if study.population.partition == "semantic" and study.population.embedding.endswith(".npy"):
        keys["population.embedding"] = file_digest(study.population.embedding)
    return {**keys, "data hash": census.data_hash}


def _preview(population: Population) -> list[dict[str, Any]]:
    """What the report needs to picture some clients, which is ids and counts but no record."""
    census, y = population.census, population.dataset.y
    if census.schema.classes is None:
        return []
    clients = roster(population.study, census, 0).clients[:PREVIEW_CLIENTS]
    return [
        {
            "client": census.names[client] if census.names else str(client),
            "labels": np.bincount(y[rows], minlength=census.schema.outputs).tolist(),
            "records": rows[:PREVIEW_RECORDS].tolist(),
        }
        for client, rows in zip(clients, population.records(0, range(len(clients))), strict=True)
    ]
