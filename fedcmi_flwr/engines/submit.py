"""Submitting a job to a SuperLink, and following a ServerApp through its output."""

import re
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

import fedcmi_flwr
from fedcmi_flwr.engines.processes import ProcessGroup, append_to_log
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import ERRORS, Event, Listener, from_line
from fedcmi_flwr.wire.job_delivery import JOB_FILE

LARGEST_APP = 10 * 2**20 - 2**17  # Flower's limit, less its list of the files. It compresses none
RESTARTS, OFFLINE_SECONDS = 3, 60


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
    """Run a job on its SuperLink. A run that Flower ends, as after a pause, is started again."""
    app, run = write_app(job, group.scratch / "fedcmi-app"), None
    for _ in range(1 + RESTARTS):
        if run:
            listener(Event("note", "The Flower run broke off. Going on from the checkpoint."))
        run = _FlowerRun(job.options.superlink or "", group, env, log, listener)
        if done := run.follow(app):
            return done
        if not run.has_progressed:
            break
    assert run
    what = "the Flower run broke off" if run.id else "flwr run did not start"
    raise RunError(f"{what}: {' '.join(run.tail)}. See {log}")


@dataclass
class _FlowerRun:
    """One `flwr run`. It exits with 0 whatever happened, so only the ServerApp's events count."""

    connection: str
    group: ProcessGroup
    env: Mapping[str, str]
    log: Path
    listener: Listener
    id: str = ""
    has_progressed: bool = False
    heard_until: float = 0.0
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=5))

    def follow(self, app: Path) -> Event | None:
        """Start it, and return its `done` event. A dropped stream is attached again."""
        try:
            done = self._stream("run", str(app), self.connection, "--stream")
            while not done and self.id and self._is_running():
                done = self._stream("log", self.id, self.connection, "--stream")
            if not done and self.id:  # it may have ended while no stream was attached
                done = self._stream("log", self.id, self.connection, "--show")
        except KeyboardInterrupt:
            if self.id:
                with suppress(subprocess.TimeoutExpired):
                    stop = ["flwr", "stop", self.id, self.connection]
                    self.group.start(stop, self.env, self.log).wait(30)
            raise
        return done

    def _stream(self, *arguments: str) -> Event | None:
        process = self.group.start(["flwr", *arguments], self.env, None)
        return follow(process, self.log, self._hear, self._remember)

    def _is_running(self) -> bool:
        """Ask the SuperLink, for as long as a short loss of the network may last."""
        command = ["flwr", "list", self.connection, "--run-id", self.id, "--format", "json"]
        deadline = time.monotonic() + OFFLINE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(1)
            output, _ = self.group.start(command, self.env, None).communicate()
            if status := re.search(r'"status": "(\w+)', output):
                return status[1] != "finished"
        return False

    def _hear(self, event: Event) -> None:
        if event.at > self.heard_until:  # a new stream repeats the whole log
            self.heard_until = event.at
            self.has_progressed |= event.kind == "progress"
            self.listener(event)

    def _remember(self, line: str) -> None:
        if started := re.search(r"Successfully started run (\d+)", line):
            self.id = started[1]
        if words := line.strip(" \n│╭╮╰╯─"):
            self.tail.append(words)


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
    if len(text) + sum(file.stat().st_size for file in source_files().values()) > LARGEST_APP:
        raise InputError(
            "your code and the values that it uses take over 6 MiB, more than fits in what Flower "
            "sends real nodes. Let it load its weights from a file that every node has."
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
