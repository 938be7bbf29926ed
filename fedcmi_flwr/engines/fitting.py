"""`fedcmi fit`: one training of a study's recipe, with nothing held out, and its model's file."""

import shutil
import tempfile
from pathlib import Path

from fedcmi_flwr.engines.choice import launch
from fedcmi_flwr.engines.resuming import KEPT
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.disk import atomic
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.ledger.outputs import check_outside_ledgers
from fedcmi_flwr.models.model_file import read_description
from fedcmi_flwr.results.selection import select
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Listener


def fit(job: Job, file: Path, point: int | None, listener: Listener) -> str:
    """Write the model, and say what it was trained on."""
    if file.is_dir() or not file.absolute().parent.is_dir():
        raise InputError(f"cannot write {file}: name a file in a folder that exists")
    check_outside_ledgers(file)
    if file.exists() and file.stat().st_size and not _is_model(file):
        raise InputError(f"{file} exists, and is not a model that fedcmi wrote. Name another file.")
    with tempfile.TemporaryDirectory(prefix="fedcmi-") as folder:
        try:
            launch(_on_everything(job, point, folder), listener)
        except RunError as error:  # without the advice on resuming, since the folder goes
            raise RunError(str(error).partition(f"\n{KEPT}")[0]) from error
        ledger = Ledger(folder)
        if diverged := select(ledger, 0, None, None).diverged:
            raise RunError(f"training diverged: {diverged[0].diverged}. Try a lower train.lr.")
        with atomic(file, RunError) as target, ledger.model_file(0, 0).open("rb") as model:
            shutil.copyfileobj(model, target)
        run = ledger.run(0, 0)
    name = next(iter(run.losses))
    losses = run.losses.get(f"shared.{name}", run.losses[name])  # the file has not adapted
    return (
        f"Wrote {file}, trained on {len(run.table.record):,} records of "
        f"{len(set(run.table.client)):,} clients. Its {name} on those is {losses[-1].mean():.4g}; "
        "`fedcmi run` tells how it does on others."
    )


def _is_model(file: Path) -> bool:
    try:
        read_description(file)
    except InputError:
        return False
    return True


def _on_everything(job: Job, point: int | None, out: str) -> Job:
    points = job.study_file.points
    at = 0 if point is None and len(points) == 1 else point
    if at is None or not 0 <= at < len(points):
        choices = "".join(
            f"\n  {at}: {Names().describe(own.settings)}" for at, own in enumerate(points)
        )
        raise InputError(f"choose one of the study's points with --point:{choices}")
    study = points[at].study
    if study.privacy.level != "none":
        raise InputError("privacy.level: its noise is seeded, so the model would not be private")
    if study.train.alone:
        raise InputError("train.alone gives no shared model. Choose another point.")
    is_given = "population.min_records" in job.study_file.given
    study = study.changed(
        design={"kind": "all", "runs": 1, "margin": None},
        population={} if is_given else {"min_records": None},
        evaluate={"count": 1, "weights": "first", "scores": False},
    )
    only = [points[at].model_copy(update={"study": study})]
    file = job.study_file.model_copy(update={"points": only, "panels": []})
    return job.model_copy(update={"study_file": file, "warnings": [job.warnings[at]], "out": out})
