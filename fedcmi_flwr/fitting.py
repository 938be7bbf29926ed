"""`fedcmi fit`: one training of a study's recipe, with nothing held out, and its model's file."""

import os
import shutil
from pathlib import Path

from fedcmi_flwr.engines.model_recipe import ModelRecipe
from fedcmi_flwr.engines.processes import ProcessGroup
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.disk import atomic
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.ledger.outputs import check_outside_ledgers
from fedcmi_flwr.models.model_file import read_description
from fedcmi_flwr.results.selection import select
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.study.display_names import Names
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Listener


def fit(job: Job, file: Path, point: int | None, listener: Listener) -> str:
    """Write the model, and say what it was trained on."""
    # The ledger goes when this process does. It lies beside the model, unless that is a pipe or a
    # device, so that if everything is killed at once it is left where its owner sees it.
    folder = file.absolute().parent if file.is_file() or not file.exists() else None
    if file.is_dir() or (folder and not (folder.is_dir() and os.access(folder, os.W_OK))):
        raise InputError(f"cannot write {file}: name a file in a folder that you can write to")
    check_outside_ledgers(file)
    if file.exists() and file.stat().st_size and not _is_model(file):
        raise InputError(f"{file} exists, and is not a model that fedcmi wrote. Name another file.")
    with ProcessGroup(folder) as group:
        recipe = ModelRecipe(Catalog(job.datasets))
        recipe.train(recipe.plan(_on_everything(job, point, group.scratch), listener), listener)
        ledger = Ledger(group.scratch)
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


def _on_everything(job: Job, point: int | None, out: Path) -> Job:
    """Reduce a job to one run of one point, which holds nothing out."""
    points = job.study_file.points
    shared = [index for index, each in enumerate(points) if not each.study.train.alone]
    if point is None and (len(points) == 1 or len(shared) == 1):
        point = min(shared, default=0)
    if point is None or not 0 <= point < len(points):
        choices = (f"\n  {n}: {Names().describe(p.settings)}" for n, p in enumerate(points))
        raise InputError(f"choose one of the study's points with --point:{''.join(choices)}")
    if grid := points[point].grid:
        raise InputError(
            f"tune: `fedcmi run` chooses {' and '.join(grid)}. Give its values with --set."
        )
    study = points[point].study.changed(population={"part": "all"})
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
    only = [points[point].model_copy(update={"study": study})]
    file = job.study_file.model_copy(update={"points": only, "panels": []})
    return job.model_copy(update={"study_file": file, "out": str(out)})
