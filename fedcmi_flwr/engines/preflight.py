"""What the launcher does before it starts anything: check, tell, and choose the ledger."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fedcmi_flwr.clients.node import choose_device
from fedcmi_flwr.engines.plan import Plan, prepare
from fedcmi_flwr.engines.resuming import difference
from fedcmi_flwr.engines.simulation import check_cluster, resources
from fedcmi_flwr.ledger import Ledger, PointEntry
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.theory.privacy import limits
from fedcmi_flwr.wire.events import Event, Listener

LISTED = 12


def check(job: Job, catalog: Catalog, listener: Listener) -> Plan:
    """Refuse bad input, and say what will be trained on. Nothing is started or written."""
    options = job.options
    if options.ray_address:
        check_cluster(options.ray_address)
    else:
        choose_device(options)
    resources(options)
    listener(Event("status", "Building the draws"))
    plan = prepare(job, catalog)
    for note in dict.fromkeys(note for point in plan.manifest.points for note in _notes(point)):
        listener(Event("note", note))
    return with_ledger(plan)


def with_ledger(plan: Plan) -> Plan:
    """Without --out, use ledgers/NAME, NAME-2 and so on: the first that is free or this study's."""
    if plan.job.out:
        return plan

    def fits(path: Path) -> bool:
        ledger = Ledger.find(path)
        return ledger is None or difference(ledger.manifest, plan.manifest) is None

    name = plan.manifest.name
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    out = next(filter(fits, (Path("ledgers", name).absolute() for name in names)))
    return replace(plan, job=plan.job.model_copy(update={"out": str(out)}))


def _notes(point: PointEntry) -> Iterator[str]:
    facts = point.facts
    lists = {"Features": facts.features, "Clients left out as too small": facts.left_out}
    for title, names in lists.items():
        if names:
            more = f" and {len(names) - LISTED} more" if len(names) > LISTED else ""
            yield f"{title} ({len(names)}): {', '.join(names[:LISTED])}{more}"
    if facts.privacy and facts.scaling != "whole-file":
        found = limits(facts.privacy, samples=point.study["population"]["samples"])
        yield (
            f"Noise {point.study['privacy']['noise']:g} gives epsilon {found.epsilon:.3g} at delta "
            f"{found.delta:g}, for replacing one {found.level}"
        )
    yield from (f"Warning: {warning}" for warning in facts.warnings)
