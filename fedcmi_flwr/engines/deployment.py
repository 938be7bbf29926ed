"""The `flower` engine on a SuperLink whose nodes hold their own data."""

import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from fedcmi_flwr.data.cache import cache_folder
from fedcmi_flwr.engines.processes import Log, ProcessGroup
from fedcmi_flwr.engines.submit import Submission
from fedcmi_flwr.engines.superlink import QUIET, Link
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener


@dataclass(frozen=True)
class Outcome:
    """A finished ledger on a host whose files the launcher cannot see."""

    table: str
    host: str
    path: str
    manifest_digest: str
    divergence: str  # empty if there was none

    @property
    def advice(self) -> str:
        remote, name = (shlex.quote(t) for t in (f"{self.host}:{self.path}", Path(self.path).name))
        return (
            f"The ledger is {self.path} on the ServerApp's host, {self.host}. For the report:\n"
            f"  scp -r {remote} . && fedcmi report {name}"
        )


def check_deployable(job: Job) -> None:
    if not Path(job.out).is_absolute():
        raise InputError("--superlink needs --out, as an absolute path on the ServerApp's host")
    for study in job.studies:
        if study.population.partition != "natural":
            raise InputError(
                '--superlink: each node is a client, so set population.partition = "natural"'
            )
        if study.train.centralized:
            raise InputError(
                "--superlink: train.centralized would need records to leave their nodes"
            )
        if study.data.classes is None and study.data.task != "regression":
            raise InputError(
                "--superlink: the server sees no labels, so declare data.classes "
                'or data.task = "regression"'
            )


def check_connection(name: str) -> None:
    from click import ClickException
    from flwr.cli.flower_config import read_superlink_connection

    try:
        read_superlink_connection(name)
    except ClickException as error:
        raise InputError(f"--superlink: {error.message}") from None


def deploy(job: Job, listener: Listener) -> Path | Outcome:
    """Run on the connection that the user's own Flower config has under that name."""
    assert job.options.superlink
    check_connection(job.options.superlink)
    cache_folder().mkdir(parents=True, exist_ok=True)
    link = Link(job.options.superlink, {**QUIET, **os.environ}, {})
    if "FLWR_HOME" in link.env:  # `flwr` is started in another folder
        link.env["FLWR_HOME"] = str(Path(link.env["FLWR_HOME"]).absolute())
    log = Log(cache_folder() / "superlink.log")
    log.path.unlink(missing_ok=True)
    with ProcessGroup() as group:
        return run_on(Submission(group, link, log), job, listener)


def run_on(submission: Submission, job: Job, listener: Listener) -> Path | Outcome:
    listener(Event("status", "Submitting the study"))
    far = Outcome(**json.loads(submission.run(job, [], listener).text))
    here = Ledger.find(job.out)
    return here.path if here and here.digest == far.manifest_digest else far
