"""A study together with how to run it. One value, so that it can be sent to other processes."""

import contextlib
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import psutil
from pydantic import Field, ValidationError

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.study.code import Code, is_reference, read_code
from fedcmi_flwr.study.file import StudyFile
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.traits import Count, Positive, Section

# Where the launcher puts the job in the Flower app that it builds.
JOB_FILE = Path(__file__).parents[1] / "job.json"


def _default_memory() -> float:
    return psutil.virtual_memory().total / 2**30 / 4


class Options(Section):
    """How to run. None of this is part of the study, so it may change when a ledger resumes."""

    engine: Literal["flower", "local"] = "flower"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus_per_client: Annotated[float, Field(gt=0, le=1)] | None = None
    ray_address: str | None = None
    superlink: str | None = None
    nodes: Count | None = None
    memory: Positive = Field(default_factory=_default_memory)  # GiB
    checkpoint_every: Annotated[float, Field(ge=0)] = 30.0  # seconds
    timeout: Positive | None = None  # seconds

    @property
    def patience(self) -> float | None:
        """How long to wait for a node. A simulated one may be given hours of work at once."""
        return self.timeout or (600.0 if self.superlink else None)


def make_options(**given: Any) -> Options:
    """Options from the values that are not None, with errors that name the flag."""
    try:
        options = Options(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag} {first['input']}: {first['msg']}") from None
    if options.engine == "flower" and os.name == "nt":
        raise InputError("fedcmi cannot start Flower's processes on Windows. Use --engine local.")
    if options.ray_address and options.superlink:
        raise InputError("--ray-address and --superlink exclude each other")
    if options.engine == "local" and (options.ray_address or options.superlink):
        raise InputError("--ray-address and --superlink need --engine flower")
    return options


class Job(Section):
    study_file: StudyFile
    code: dict[str, Code]  # by the model.name or strategy.name that refers to it
    out: str  # empty until a default is chosen
    options: Options
    folder: str = Field(default_factory=os.getcwd)

    def with_options(self, **changes: Any) -> Self:
        return self.model_copy(update={"options": self.options.model_copy(update=changes)})

    def enter_folder(self) -> None:
        """Go where the launcher was, since a user's code may open files by relative paths."""
        with contextlib.suppress(OSError):  # a cluster's other hosts need not have it
            os.chdir(self.folder)

    @property
    def studies(self) -> list[Study]:
        return [point.study for point in self.study_file.points]


def make_job(
    study_file: StudyFile, out: str | Path | None, options: Options, code: dict[str, Code]
) -> Job:
    """Gather the users' files that the study refers to, beside the `code` already at hand."""
    code = dict(code)
    for point in study_file.points:
        names = {"model.name": point.study.model.name, "strategy.name": point.study.strategy.name}
        for key, name in names.items():
            if is_reference(name) and name not in code:
                code[name] = read_code(name, key)
    # With real nodes the path is another host's, and means nothing here.
    where = str(Path(out).expanduser().absolute() if out and not options.superlink else out or "")
    return Job(study_file=study_file, code=code, out=where, options=options)
