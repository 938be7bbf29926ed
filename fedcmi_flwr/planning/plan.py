"""A job's plan: everything that can be checked and written down before the first round."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from fedcmi_flwr.clients.preflight import Preflight, run_preflight, sample_size
from fedcmi_flwr.clients.rates import default_rate
from fedcmi_flwr.data.pool_info import PoolInfo
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.digests import tensor_digest
from fedcmi_flwr.ledger import Facts, Ledger, Manifest, PointEntry
from fedcmi_flwr.models import losses
from fedcmi_flwr.models.layout import Layout
from fedcmi_flwr.models.loader import build_model, model_key
from fedcmi_flwr.models.model_file import describe
from fedcmi_flwr.models.records import Records, passes_labels
from fedcmi_flwr.planning.accounting import account, account_all
from fedcmi_flwr.running.recipe import Plan, make_entry, make_manifest
from fedcmi_flwr.sampling import summaries
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.strategies.fedavg import select_clients
from fedcmi_flwr.strategies.lbfgs import MEMORY
from fedcmi_flwr.strategies.preflight import first_request, try_strategy
from fedcmi_flwr.strategies.stack import PointPlan, less_memory
from fedcmi_flwr.study.data_keys import CHARACTERS
from fedcmi_flwr.study.defaults import LBFGS
from fedcmi_flwr.study.directions import check_directions
from fedcmi_flwr.study.identity import identity_of
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.events import Event, Listener
from fedcmi_flwr.wire.requests import Request, Setup, Vector

# A run's weights are held by the server, its messages, Ray's store and the node, on both ways.
COPIES = 10
GRID = 16  # points
LISTED = 12  # names in a note
WORK_OF_A_STEP = 2 * 10**6  # Python's part, in records x weights
UNBOUNDED: list[float | None] = [None, None]


@dataclass(frozen=True)
class ModelPlan(Plan):
    """A plan whose `work` is counted in records x weights."""

    points: list[PointPlan]
    preflights: list[Preflight]

    @property
    def total_work(self) -> list[float]:
        return [runs * work for runs, work in zip(self.most_runs, self.work, strict=True)]

    def why_not_resumed(self, point: int, stored: PointEntry) -> str:
        trainer = stored.facts.trainer
        why = self.preflights[point].choice.why_not(trainer)
        return f"began with the {trainer} trainer, which now declines: {why}" if why else ""

    def less_memory(self, ledger: Ledger) -> str:
        return less_memory(self.points, ledger.checkpoint_runs(), self.job.options.memory)

    def with_trainers_of(self, manifest: Manifest) -> Self:
        """Keep to a ledger's trainers, since another would round and drop out otherwise."""
        points, preflights = [], []
        for point, preflight, stored in zip(
            self.points, self.preflights, manifest.points, strict=True
        ):
            choice = preflight.choice.kept_to(stored.facts.trainer)
            points.append(replace(point, setup=replace(point.setup, trainer=choice.trainer)))
            preflights.append(replace(preflight, choice=choice))
        return replace(self, points=points, preflights=preflights)


def plan_simulation(job: Job, catalog: Catalog, listener: Listener) -> ModelPlan:
    """Plan from the data itself. Every draw is built, so too little data shows now."""
    if job.studies[0].app:
        raise InputError("only `fedcmi run` takes a Flower app. To train it once, use `flwr run`.")
    listener(Event("status", "Building the draws"))
    planned, lists, shown = [], dict[Any, Any](), set[tuple[str, ...]]()
    for index, study in enumerate(job.studies):
        catalog.keep([study])
        population = catalog.population(study)
        if (summary := population.dataset.summary) and summary not in shown:
            shown.add(summary)
            listener(Event("note", "\n".join(summary)))
        pool = population.pool_info
        # Points mostly have the same clients, whose names are then held once.
        long = {name: getattr(pool, name) for name in ("names", "sizes", "left_out")}
        pool = replace(pool, **{name: lists.setdefault(v, v) for name, v in long.items()})
        if study.finds_rate:
            job = job.with_rate(index, default_rate(study, population, job))
        planned.append(_plan_point(job, index, pool, population))
    return _plan(job, planned, listener)


def plan_for_nodes(job: Job, pools: list[PoolInfo], listener: Listener) -> ModelPlan:
    """Plan from what real nodes tell of themselves at each point, without seeing a record."""
    planned = [_plan_point(job, index, pool, None) for index, pool in enumerate(pools)]
    if overall := account_all(job.studies, [point.runs for point, _, _ in planned]):
        for *_, entry in planned:
            assert entry.facts.privacy
            entry.facts.privacy["all_runs"] = overall
    return _plan(job, planned, listener)


def _plan(
    job: Job, planned: list[tuple[PointPlan, Preflight, PointEntry]], listener: Listener
) -> ModelPlan:
    points, preflights, entries = map(list, zip(*planned, strict=True))
    for note in dict.fromkeys(chain(*map(_notes, entries, preflights))):
        listener(Event("note", note))
    manifest = make_manifest(job, entries, ("flwr", "torch", "numpy"))
    runs, work = [point.runs for point in points], list(map(_work_of_a_run, points))
    return ModelPlan(job, manifest, runs, work, points, preflights)


def _work_of_a_run(point: PointPlan) -> int:
    train, assignment = point.study.train, design_of(point.study).assign(point.pool, 0)
    sizes = assignment.trained[assignment.takes_part]
    records, weights = int(sizes.sum()), point.layout.size("shared", "personal", "frozen")
    steps = len(sizes) if train.batch_size == "full" else records // train.batch_size
    return train.rounds * train.epochs * (records * weights + steps * WORK_OF_A_STEP)


def _plan_point(
    job: Job, index: int, pool: PoolInfo, population: Population | None
) -> tuple[PointPlan, Preflight, PointEntry]:
    study, schema = job.study_file.points[index].study, pool.schema
    assignment = design_of(study).assign(pool, 0)

    def request_for(layout: Layout, weights: Vector) -> Request:
        return first_request(study, assignment, layout, weights, job.code)

    pooled = assignment.trained[assignment.takes_part].sum(keepdims=True)
    sizes = pooled if study.train.centralized else assignment.trained
    records, first, names = _sample_records(study, pool, population)
    preflight = run_preflight(study, job, records, first, names, sizes, request_for)
    if (
        study.evaluate.weights != "none"
        and study.data.text
        and study.data.tokenizer == CHARACTERS
        and not study.data.alphabet
    ):
        raise InputError("data.alphabet: declare it, or nobody could use the weights on new text")
    layout, frozen, varies = preflight.layout, tensor_digest([]), False
    if layout.names("frozen"):
        built = (build_model(study, schema, job.code, draw) for draw in (0, 1))
        frozen, other = (tensor_digest(layout.tensors(next(built), "frozen")) for _ in range(2))
        varies = frozen != other

    size = _run_bytes(study, pool, preflight, on_nodes=population is None)
    if varies:  # a node then builds each draw's model
        size += 20 * layout.size("frozen")
    if size > job.options.memory * 2**30:
        raise InputError(
            f"--memory: one run needs about {size / 2**30:.3g} GiB, "
            f"and the budget is {job.options.memory:.3g} GiB"
        )
    if study.strategy.is_flowers:
        outcome = try_strategy(study, pool, layout, preflight.reads, job.code)
        preflight = replace(preflight, outcome=preflight.outcome | outcome)

    held = {model_key(study, schema): 8 * layout.size("frozen")} if layout.names("frozen") else {}
    if population:  # its records as read and as tensors, their rows by client, and the names
        x = population.dataset.x
        held[pool.data_hash] = 2 * x.nbytes + 32 * len(x) + 300 * len(pool.names)
    dataset = population.dataset if population else None
    # Nothing is known of a user's loss, which may well be negative.
    task = None if study.model.losses else losses.BY_TASK[schema.task]
    ranges, description = _ranges(study, preflight.losses), describe(study, schema, dataset)
    point = PointPlan(
        study=study,
        pool=pool,
        layout=layout,
        setup=Setup(
            summaries.digest(population) if population else "",
            preflight.fingerprint,
            0,
            preflight.moving,
            preflight.choice.trainer,
            preflight.choice.pads,
        ),
        frozen=frozen,
        ranges=ranges,
        grids={},
        guessing=task.guessing(schema.outputs) if task else -math.inf,
        reads=preflight.reads,
        description=description,
        run_bytes=size,
        held=held,
    )
    entry = _describe_point(job, index, point, preflight, population)
    if study.design.is_supersample and not pool.has_records:
        point = replace(point, grids=dict(_grids(entry.facts)))
    return point, preflight, entry


def _grids(facts: Facts) -> Iterator[tuple[str, list[float]]]:
    """Yield the points, fixed beforehand, on which real nodes count each loss that has a floor."""
    for name, (low, high) in facts.losses.items():
        if low is not None and high is not None:
            yield name, np.linspace(low, high, GRID).tolist()
        elif low is not None:  # it doubles at each step, and has a trivial model's loss inside
            usual = facts.trivial.get(name.removeprefix("shared.")) or 1.0
            yield name, [low, *(low + usual * 2.0 ** (np.arange(GRID - 1) - 6)).tolist()]


def _run_bytes(study: Study, pool: PoolInfo, preflight: Preflight, *, on_nodes: bool) -> int:
    """Return the memory that one run takes in a stack."""
    assignment = design_of(study).assign(pool, 0)
    training, records = len(select_clients(study, assignment, 1)), int(assignment.sizes.sum())
    updates = len(assignment) if on_nodes else training if preflight.reduce == "each" else 1
    weights = 4 * preflight.layout.size("shared") * (COPIES + 4 * (updates - 1))
    if study.strategy.name == LBFGS:  # each fit's history, old and new, in float64
        weights += (
            32 * MEMORY * preflight.layout.size("shared") * (training if study.train.alone else 1)
        )
    kept = preflight.seat_bytes * (int(assignment.takes_part.sum()) + 4 * training)
    scores = 4 * pool.schema.outputs if study.evaluate.scores else 0
    evaluation = 8 * max(len(preflight.losses), 2) + scores
    return weights + kept + (64 + evaluation * len(study.evaluated_rounds)) * records


def _sample_records(
    study: Study, pool: PoolInfo, population: Population | None
) -> tuple[Records, int, list[str]]:
    """Sample the training records of run 0's smallest and largest clients.

    Return them with the count of the first one's, and the two names.
    """
    design = design_of(study)
    assignment = design.assign(pool, 0)
    trained = assignment.trained
    seats = np.argsort(trained, kind="stable")[[0, -1]].tolist()
    sizes = [min(int(trained[seat]), sample_size(study)) for seat in seats]
    names = [pool.names[assignment.clients[seat]] if pool.names else str(seat) for seat in seats]
    if population is None:
        return Records.made_up(pool.schema, sum(sizes)), sizes[0], names
    rows = [
        held[design.split(study.seed, 0, seat, len(held))][:size]
        for seat, size, held in zip(seats, sizes, population.records(0, seats), strict=True)
    ]
    records = Records.of(population.dataset, unscaled=passes_labels(study))
    return records.subset(np.concatenate(rows)), sizes[0], names


def _ranges(study: Study, names: list[str]) -> Mapping[str, list[float | None]]:
    ranges = {name: UNBOUNDED if study.model.losses else losses.RANGES[name] for name in names}
    shared = {} if study.scored == "shared" else {f"shared.{k}": v for k, v in ranges.items()}
    if taken := [name for name in names if name.startswith("shared.")]:
        raise InputError(f"model.losses: names like `{taken[0]}` are kept for the shared model's")
    return ranges | shared


def _describe_point(
    job: Job, index: int, plan: PointPlan, preflight: Preflight, population: Population | None
) -> PointEntry:
    """Gather a point's facts. A server that sees no record has no `population`."""
    study, pool, schema = plan.study, plan.pool, plan.pool.schema
    trained = preflight.losses[0] if study.model.losses else losses.BY_TASK[schema.task].trained
    if study.model.losses:
        check_directions(study, preflight.losses)
    trivial = summaries.trivial_risks(population) if population else dict(pool.trivial)
    facts = Facts(
        data_hash=pool.data_hash,
        losses=_declared(study, plan, trained),
        training_loss=trained,
        sampling=pool.sampling,
        design=design_of(study).facts_for(pool),
        pool=_listed(pool.names) or None,
        left_out=_listed(pool.left_out),
        events=list(pool.events) if len(schema.classes or ()) == 2 else [],
        label=pool.label,
        groups={name: list(values) for name, values in pool.groups},
        scaling=pool.scaling,
        features=_listed(schema.features),
        classes=None if schema.classes is None else list(schema.classes),
        embedding=study.population.embedding if study.population.partition == "semantic" else None,
        preview=summaries.preview(population) if population else [],
        trivial={} if study.model.losses else trivial,
        privacy=account(study),
        scored=study.scored,
        alone=study.train.alone,
        scores=study.evaluate.scores,
        missing=[list(counts) for counts in pool.missing],
        trainer=preflight.choice.trainer,
        fingerprint=preflight.fingerprint,
        trial=preflight.outcome if study.runs_users_code else {},
        warnings=[*pool.warnings, *preflight.remarks],
    )
    identity = identity_of(study, job.code, pool.data_hash)
    return make_entry(job, index, facts, identity, plan.runs)


def _notes(point: PointEntry, preflight: Preflight) -> Iterator[str]:
    """Yield what was read, the epsilon, and any warnings."""
    facts = point.facts
    lists = {"Features": facts.features, "Clients left out as too small": facts.left_out}
    for title, names in lists.items():
        if names:
            more = f" and {len(names) - LISTED} more" if len(names) > LISTED else ""
            yield f"{title} ({len(names)}): {', '.join(names[:LISTED])}{more}"
    if facts.privacy and facts.scaling != "whole-file" and not point.study["model"]["personal"]:
        from fedcmi_flwr.theory.privacy import limits  # scipy is slow to import

        limit = limits(facts.privacy, samples=point.study["population"]["samples"])
        yield (
            f"Noise {point.study['privacy']['noise']:g} gives epsilon {limit.epsilon:.3g} at delta "
            f"{limit.delta:g}, for replacing one {limit.level} in one training"
        )
        if overall := facts.privacy.get("all_runs"):
            yield (
                f"Over all {overall['runs']:,} runs, epsilon is "
                f"{limits(overall, samples=1).epsilon:.3g}. Both cover the model updates alone."
            )
    if point.study["finds_rate"] and (preflight.reads is None or "lr" in preflight.reads):
        yield f"The study gives no train.lr, so it is {point.study['train']['lr']:g}"
    if personal := preflight.layout.names("personal"):
        yield f"Personal tensors ({len(personal)}): {', '.join(personal)}"
    yield from (f"Warning: {warning}" for warning in facts.warnings)


def _declared(study: Study, plan: PointPlan, trained: str) -> dict[str, list[float | None]]:
    declared = {trained: study.evaluate.loss_range, **study.evaluate.ranges}
    if unknown := declared.keys() - plan.ranges.keys():
        raise InputError(
            f"evaluate.ranges: there is no loss `{min(unknown)}`, only {', '.join(plan.ranges)}"
        )
    return {
        name: [*(declared.get(name) or declared.get(name.removeprefix("shared.")) or known)]
        for name, known in plan.ranges.items()
    }


@functools.lru_cache(maxsize=4)
def _listed(names: tuple[str, ...]) -> list[str]:
    """Return one list for all the points that have these names."""
    return list(names)
