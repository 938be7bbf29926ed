"""What the manifest says of each point: its keys, what makes it this study, and its facts."""

import functools
from collections.abc import Iterator

from fedcmi_flwr.clients.preflight import Preflight
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Facts, PointEntry
from fedcmi_flwr.models.losses import BY_TASK
from fedcmi_flwr.planning.accounting import account
from fedcmi_flwr.running.recipe import make_entry
from fedcmi_flwr.sampling import summaries
from fedcmi_flwr.sampling.designs import design_of
from fedcmi_flwr.sampling.populations import Population
from fedcmi_flwr.strategies.stack import PointPlan
from fedcmi_flwr.study.directions import check_directions
from fedcmi_flwr.study.identity import identity_of
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.study.keys import Study

LISTED = 12


def describe_point(
    job: Job, index: int, plan: PointPlan, preflight: Preflight, population: Population | None
) -> PointEntry:
    """Gather a point's facts. A server that sees no record has no `population`."""
    study, pool, schema = plan.study, plan.pool, plan.pool.schema
    trained = preflight.losses[0] if study.model.losses else BY_TASK[schema.task].trained
    if study.model.losses:
        check_directions(study, preflight.losses)
    trivial = summaries.trivial_risks(population) if population and not study.model.losses else {}
    facts = Facts(
        data_hash=pool.data_hash,
        losses=_declared(study, plan, trained),
        training_loss=trained,
        sampling=pool.sampling,
        design=design_of(study).facts_for(pool),
        pool=_listed(pool.names) or None,
        left_out=_listed(pool.left_out),
        scaling=pool.scaling,
        features=_listed(schema.features),
        classes=None if schema.classes is None else list(schema.classes),
        embedding=study.population.embedding if study.population.partition == "semantic" else None,
        preview=summaries.preview(population) if population else [],
        trivial=trivial,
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


def notes_before_training(point: PointEntry, preflight: Preflight) -> Iterator[str]:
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
            f"{limit.delta:g}, for replacing one {limit.level}"
        )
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
