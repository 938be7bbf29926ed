"""From a job to a finished ledger, on whichever engine its options name."""

from pathlib import Path

from fedcmi_flwr.engines.deployment import Outcome, check_deployable, deploy
from fedcmi_flwr.engines.driver import report_damage, unfinished
from fedcmi_flwr.engines.local import run_locally
from fedcmi_flwr.engines.preflight import check
from fedcmi_flwr.engines.resuming import merged
from fedcmi_flwr.engines.simulation import simulate
from fedcmi_flwr.errors import RunError
from fedcmi_flwr.ledger import LedgerWriter
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Listener


def launch(job: Job, listener: Listener) -> Path | Outcome:
    if job.options.superlink:
        check_deployable(job)
        return deploy(job, listener)
    catalog = Catalog()
    plan = check(job, catalog, listener)
    out = Path(plan.job.out)
    # The process that trains takes the lock again. This is to refuse a ledger before Flower starts.
    with LedgerWriter.open(out, plan.manifest, merged) as ledger:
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
