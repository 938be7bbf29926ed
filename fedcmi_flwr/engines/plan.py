"""A job's plan: everything that can be checked and written down before the first round."""

import math
import platform
from dataclasses import dataclass, replace
from importlib import metadata

from torch import nn

from fedcmi_flwr import __version__
from fedcmi_flwr.engines.accounting import account
from fedcmi_flwr.engines.entries import entry, preview
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Manifest
from fedcmi_flwr.models.check import check_fit
from fedcmi_flwr.models.layout import State
from fedcmi_flwr.models.loader import build_model
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import Seats, sampler
from fedcmi_flwr.sampling.pool_info import PoolInfo
from fedcmi_flwr.strategies.state import make_aggregator
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study

MAX_RUNS = 100_000
# A run's weights are held by the server, its messages, Ray's store and the node, on both ways.
COPIES = 10


@dataclass(frozen=True)
class Plan:
    job: Job
    pools: list[PoolInfo]
    manifest: Manifest
    run_bytes: list[int]  # for each point, the memory that one of its runs takes in a stack


def prepare(job: Job, catalog: Catalog) -> Plan:
    """The plan of a simulation. It builds every draw, so too little data shows now."""
    for study in job.studies:
        if study.design.total_runs > MAX_RUNS:
            raise InputError(f"design.runs: a point has at most {MAX_RUNS:,} runs")
    populations = [catalog.population(study) for study in job.studies]
    plan = plan_for(job, [population.pool_info for population in populations])
    points = [
        replace(point, facts=replace(point.facts, preview=preview(population)))
        for point, population in zip(plan.manifest.points, populations, strict=True)
    ]
    return replace(plan, manifest=replace(plan.manifest, points=points))


def plan_for(job: Job, pools: list[PoolInfo]) -> Plan:
    """The plan from what the server knows, which is all that it has with real nodes."""
    entries, run_bytes = [], []
    for point, pool_info in zip(job.study_file.points, pools, strict=True):
        study, schema = point.study, pool_info.schema
        roster, model = sampler(study).seats(pool_info, 0), build_model(study, schema, job.code)
        run_bytes.append(_run_bytes(job, study, roster, model))
        batch = math.inf if study.train.batch_size == "full" else study.train.batch_size
        check_fit(model, study.model.name, schema, int(min(batch, roster.trained.min())))
        entries.append(entry(job, point, pool_info, account(study, model, schema)))
    versions = {"fedcmi": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("flwr", "torch", "numpy")}
    panels = [panel.model_dump() for panel in job.study_file.panels]
    return Plan(job, pools, Manifest(job.study_file.name, entries, panels, versions), run_bytes)


def _run_bytes(job: Job, study: Study, roster: Seats, model: nn.Module) -> int:
    """The memory that one run takes in a stack, which must be within the budget."""
    state, updates = State(model), 1
    if make_aggregator(study, roster, state, job.code).reduce == "each":
        updates = len(sampler(study).training_seats(roster, 0, 1))
    if job.options.superlink:
        updates = len(roster)
    weights = 4 * state.read().numel() * (COPIES + 4 * (updates - 1))
    size = weights + (64 + 16 * len(study.evaluated_rounds)) * int(roster.sizes.sum())
    if size > job.options.memory * 2**30:
        raise InputError(
            f"--memory: one run needs about {size / 2**30:.3g} GiB, "
            f"and the budget is {job.options.memory:.3g} GiB"
        )
    return size
