"""Submitting a job to a SuperLink, and following a ServerApp through its output."""

import re
import subprocess
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import tomli_w

import fedcmi_flwr
from fedcmi_flwr.engines.processes import ProcessGroup, append_to_log
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import ERRORS, Event, Listener, from_line
from fedcmi_flwr.wire.job_delivery import JOB_FILE

LARGEST_JOB = 9 * 2**20  # compressed


def follow(
    process: "subprocess.Popen[str]",
    log: Path,
    listener: Listener,
    on_line: Callable[[str], None] = lambda line: None,
) -> Event | None:
    """Pass on a ServerApp's events, raise its error, and log the process's other lines.

    Returns:
        The `done` event, or None if the process ended without one.
    """
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            if (event := from_line(line)) is None:
                on_line(append_to_log(log, line))
            elif event.kind in ERRORS:
                raise ERRORS[event.kind](event.text)
            elif event.kind == "done":
                return event
            else:
                listener(event)
    return None


def submit(
    job: Job, group: ProcessGroup, env: Mapping[str, str], log: Path, listener: Listener
) -> Event:
    """Run a job on its SuperLink. `flwr run` exits with 0 whatever happened, so events count."""
    connection, run_ids, tail = job.options.superlink or "", list[str](), deque[str](maxlen=5)

    def remember(line: str) -> None:
        run_ids.extend(re.findall(r"Successfully started run (\d+)", line))
        if words := line.strip(" \n│╭╮╰╯─"):
            tail.append(words)

    app = write_app(job, group.scratch / "fedcmi-app")
    stream = group.start(["flwr", "run", str(app), connection, "--stream"], env, None)
    try:
        if done := follow(stream, log, listener, remember):
            return done
    except KeyboardInterrupt:
        for run_id in run_ids:
            with suppress(subprocess.TimeoutExpired):
                group.start(["flwr", "stop", run_id, connection], env, log).wait(30)
        raise
    what = "the Flower run broke off" if run_ids else "flwr run did not start"
    raise RunError(f"{what}: {' '.join(tail)}. See {log}")


def source_files() -> dict[str, Path]:
    """Return the package's modules by their installed path, in a wheel, a checkout or a bundle."""
    package = Path(fedcmi_flwr.__file__).parent
    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    for name in ("strategies", "clients", "experiments"):
        folder = next(Path(r, name) for r in fedcmi_flwr.__path__ if Path(r, name).is_dir())
        files |= {f"{name}/{f.relative_to(folder).as_posix()}": f for f in folder.rglob("*.py")}
    return dict(sorted(files.items()))


def write_app(job: Job, folder: Path) -> Path:
    """Write the Flower app that real nodes are sent: this package's code, and the job."""
    package, text = folder / "fedcmi_flwr", job.model_dump_json().encode()
    if len(zlib.compress(text, 1)) > LARGEST_JOB:
        raise InputError(
            "your code and the values that it uses take over 9 MiB, and Flower sends real "
            "nodes at most 10. Let it load its weights from a file that every node has."
        )
    for name, file in source_files().items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(file.read_bytes())
    (package / JOB_FILE.parent.name / JOB_FILE.name).write_bytes(text)
    components = {f"{side}app": f"fedcmi_flwr.{side}_app:app" for side in ("server", "client")}
    project = {
        "project": {"name": "fedcmi-flwr", "version": fedcmi_flwr.__version__, "dependencies": []},
        "tool": {"flwr": {"app": {"publisher": "fedcmi", "components": components}}},
    }
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return folder
