"""A study together with how to run it. One value, so that it can be sent to other processes."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.disk import usable_path
from fedcmi_flwr.helpers.machine import usable_memory
from fedcmi_flwr.study.code import Code, read_code
from fedcmi_flwr.study.data_keys import ON_NODES
from fedcmi_flwr.study.file import StudyFile, ready_studies
from fedcmi_flwr.study.keys import KEYS, Study, is_reference
from fedcmi_flwr.study.traits import Positive, Section

NODES_PER_GIB = 16  # of the machine's memory, where each is a process
LEAST_GPU_SHARE = 1e-4  # Ray counts no finer
ENDLESS = {"memory": 2.0**30, "timeout": 1e9}  # more means the same, and would overflow


def _default_memory() -> float:
    return usable_memory() / 2**30 / 4


class Options(Section):
    """How to run. None of this is part of the study, so it may change when a ledger resumes."""

    engine: Literal["flower", "local"] = "flower"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus_per_client: Annotated[float, Field(ge=LEAST_GPU_SHARE, le=1)] | None = None
    ray_address: str | None = None
    superlink: str | None = None
    nodes: Annotated[int, Field(ge=1, le=10**6)] | None = None
    memory: Positive = Field(default_factory=_default_memory)  # GiB
    checkpoint_every: Annotated[float, Field(ge=0)] = 30.0  # seconds
    timeout: Positive | None = None  # seconds


def make_options(**given: Any) -> Options:
    """Make options from the values that are not None, with errors that name the flag."""
    try:
        for name in given.keys() & {"engine", "device"}:
            given[name] = given[name].lower() if isinstance(given[name], str) else given[name]
        options = Options(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).replace("_", "-")
        raise InputError(f"--{flag} {first['input']}: {first['msg']}") from None
    if options.engine == "flower" and os.name == "nt":
        raise InputError("fedcmi cannot start Flower's processes on Windows. Use --engine local.")
    if options.gpus_per_client and options.device == "cpu":
        raise InputError("--gpus-per-client contradicts --device cpu")
    if options.ray_address and options.superlink:
        raise InputError("--ray-address and --superlink exclude each other")
    if options.engine == "local" and (options.ray_address or options.superlink):
        raise InputError("--ray-address and --superlink need --engine flower")
    if options.engine == "local" and options.timeout:
        raise InputError("--timeout has no effect with --engine local, which awaits no node")
    is_elsewhere = options.ray_address or options.superlink or options.gpus_per_client
    most = NODES_PER_GIB * usable_memory() >> 30
    if options.engine == "flower" and not is_elsewhere and (options.nodes or 0) > most:
        raise InputError(f"--nodes: each is a process, and this machine has room for {most:,}")
    endless = {key: most for key, most in ENDLESS.items() if (getattr(options, key) or 0) > most}
    return options.model_copy(update=endless)


class Job(Section):
    study_file: StudyFile
    code: dict[str, Code]  # by the key's value that refers to it
    out: str  # empty until a default is chosen
    options: Options
    folder: str = Field(default_factory=os.getcwd)
    # Data from Python, by the JSON of the data keys that read it. It must never reach a file.
    datasets: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)

    @property
    def studies(self) -> list[Study]:
        return [point.study for point in self.study_file.points]

    def with_options(self, **changes: Any) -> Self:
        return self.model_copy(update={"options": self.options.model_copy(update=changes)})

    def with_studies(self, studies: Iterable[Study]) -> Self:
        """Return the job with another study at each of its points."""
        pairs = zip(self.study_file.points, studies, strict=True)
        points = [point.model_copy(update={"study": study}) for point, study in pairs]
        file = self.study_file.model_copy(update={"points": points})
        return self.model_copy(update={"study_file": file})

    def with_rate(self, point: int, lr: float) -> Self:
        """Return the job with another train.lr at one point."""
        points = list(self.study_file.points)
        study = points[point].study.changed(train={"lr": lr})
        points[point] = points[point].model_copy(update={"study": study})
        file = self.study_file.model_copy(update={"points": points})
        return self.model_copy(update={"study_file": file})

    def enter_folder(self) -> None:
        """Go where the launcher was, since a user's code may open files by relative paths."""
        with contextlib.suppress(OSError):  # a cluster's other hosts need not have it
            os.chdir(self.folder)


def make_job(
    file: StudyFile, out: str | Path | None, options: Options, code: dict[str, Code]
) -> Job:
    """Gather the users' files that the study refers to, beside the `code` already at hand."""
    references = {
        value: name
        for name, key in KEYS.items()
        if key.kind == "code"
        for point in file.points
        for study in point.studies
        if is_reference(value := study.value(name)) and value not in code
    }
    # With real nodes the path is another host's, and means nothing here.
    is_here = out and not options.superlink
    where = str(usable_path(out, "--out").absolute() if out and is_here else out or "")
    code = code | read_code(references)
    job = Job(study_file=file, code=code, out=where, options=options)
    if options.superlink:
        job = job.with_studies(study.changed(data={"source": ON_NODES}) for study in job.studies)
    for source in (Path(study.data.source) for study in job.studies):
        if (
            file.about
            and source.parent == ready_studies()[file.name].parent
            and not source.exists()
        ):
            raise InputError(f"{file.name} needs data that does not come with it.\n{file.about}")
    if not file.given:
        raise InputError('the study is empty. Give it a data.source, such as "digits".')
    if idle := job.study_file.idle_keys():
        lines = (f"{name} has no effect: it needs {KEYS[name].needs}." for name in idle)
        raise InputError("\n".join([*lines, "Give what is needed, or remove what has no effect."]))
    return job
