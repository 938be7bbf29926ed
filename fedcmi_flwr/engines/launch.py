"""From a job to a finished ledger, on whichever engine its options name."""

import itertools
from dataclasses import replace
from pathlib import Path

from fedcmi_flwr.clients.host import choose_device
from fedcmi_flwr.data.catalog import Catalog
from fedcmi_flwr.engines.deployment import Elsewhere, check_deployable, deploy
from fedcmi_flwr.engines.driver import report_damage, unfinished
from fedcmi_flwr.engines.local import run_locally
from fedcmi_flwr.engines.prepare import Plan, prepare
from fedcmi_flwr.engines.simulation import check_cluster, resources, simulate
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.events import Event, Listener
from fedcmi_flwr.job import Job
from fedcmi_flwr.ledger import Ledger, LedgerWriter
from fedcmi_flwr.ledger.store import MANIFEST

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
    for note in dict.fromkeys(_notes(plan)):
        listener(Event("note", note))
    return plan if job.out else default_ledger(plan)


def launch(job: Job, listener: Listener) -> Path | Elsewhere:
    if job.options.superlink:
        check_deployable(job)
        return deploy(job, listener)
    catalog = Catalog()
    plan = check(job, catalog, listener)
    out = Path(plan.job.out)
    # The process that trains takes the lock again. This is to refuse a ledger before Flower starts.
    with LedgerWriter.open(out, plan.manifest) as ledger:
        report_damage(ledger, listener)
        waiting = unfinished(plan, ledger)
    try:
        if waiting and job.options.engine == "local":
            run_locally(plan, catalog, listener)
        elif waiting:
            del catalog
            simulate(plan.job, listener)
    except RunError as error:
        raise RunError(
            f"{error}\nWhat has finished is in {out}; the same command resumes."
        ) from error
    return out


def default_ledger(plan: Plan) -> Plan:
    """Use ledgers/NAME, or NAME-2 and so on: the first that is free or holds this study."""

    def fits(path: Path) -> bool:
        if not (path / MANIFEST).exists():
            return True
        return Ledger(path).manifest.difference(plan.manifest) is None

    name = plan.manifest.name
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    out = next(filter(fits, (Path("ledgers", name).absolute() for name in names)))
    return replace(plan, job=plan.job.model_copy(update={"out": str(out)}))


def _notes(plan: Plan) -> list[str]:
    def listed(names: tuple[str, ...]) -> str:
        more = f" and {len(names) - LISTED} more" if len(names) > LISTED else ""
        return ", ".join(names[:LISTED]) + more

    notes = []
    for census in plan.censuses:
        if features := census.schema.features:
            notes.append(f"Features ({len(features)}): {listed(features)}")
        if census.left_out:
            notes.append(
                f"Clients left out as too small ({len(census.left_out)}): {listed(census.left_out)}"
            )
        notes += [f"Warning: {warning}" for warning in census.warnings]
    return notes
