"""One `flwr run`: its app, and following it through its log to its real outcome."""

import json
import queue
import re
import subprocess
import time
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil
import tomli_w

import fedcmi_flwr
from fedcmi_flwr.engines.processes import Log, ProcessGroup, follow, plain
from fedcmi_flwr.engines.superlink import Link
from fedcmi_flwr.errors import InputError, NodeLostError, RunError
from fedcmi_flwr.study.job import Job
from fedcmi_flwr.wire.events import Event, Listener, from_line
from fedcmi_flwr.wire.job_delivery import JOB_FILE

_ERRORS = {"bad-input": InputError, "node-lost": NodeLostError, "failed": RunError}
# After a process ends, its last words may still be on their way through the SuperLink.
GRACE_SECONDS = 3
TAIL_LINES = 1000  # enough for the chained tracebacks with which Flower ends
LARGEST_JOB = 9 * 2**20  # compressed


class Submission:
    """`flwr run` exits with 0 whatever happened, so the ServerApp's events are what counts."""

    def __init__(self, group: ProcessGroup, link: Link, log: Log) -> None:
        self._group, self._link, self._log = group, link, log
        self._run_id: str | None = None
        self._server: int | None = None
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)

    def start(self, job: Job | None, flags: list[str]) -> Self:
        app = write_app(job, self._group.scratch / "fedcmi-app")
        command = ["flwr", "run", str(app), self._link.connection, "--stream", *flags]
        self._stream = self._group.start(command, self._link.env, None)
        return self

    def follow(self, listener: Listener) -> Event:
        """Return the `done` event, or raise what went wrong."""
        try:
            for event in self._events(self._stream):
                if event.kind in _ERRORS:
                    raise _ERRORS[event.kind](event.text)
                if event.kind == "done":
                    return event
                if event.kind == "started" and self._link.processes:
                    self._server = int(event.value)
                listener(event)
        except KeyboardInterrupt:
            if self._run_id and not self._link.processes:  # on someone else's SuperLink
                self._flwr("stop", self._run_id, self._link.connection)
            raise
        raise RunError(f"{self._cause()}. See {self._log.path}")

    def _events(self, stream: "subprocess.Popen[str]") -> Iterator[Event]:
        lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        reader = follow(stream, lines.put)
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            if deadline is None and self._ended():
                deadline = time.monotonic() + GRACE_SECONDS
            try:
                line = lines.get(timeout=0.5)
            except queue.Empty:
                if reader.is_alive() or not lines.empty():
                    continue
                return
            if event := from_line(line):
                yield event
            else:
                self._remember(line)

    def _remember(self, line: str) -> None:
        if started := re.search(r"Successfully started run (\d+)", line):
            self._run_id = started[1]
        self._tail.append(plain(line))
        self._log.write(line)  # nowhere else does Flower put the ServerApp's and Ray's output

    def _ended(self) -> str | None:
        """The first of our processes that is gone."""
        for name, process in self._link.processes.items():
            if process.poll() is not None:
                return name
        try:
            dead = self._server and psutil.Process(self._server).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            dead = True
        return "ServerApp" if dead else None

    def _cause(self) -> str:
        ended, lines = self._ended(), (line.strip(" \n│╭╮╰╯─") for line in self._tail)
        last_words = " ".join([*filter(None, lines)][-5:])
        if ended in self._link.processes:
            return f"Flower's {ended} died"
        if self._run_id is None:
            return f"flwr run did not start: {last_words}"
        listed = self._flwr(
            "list", self._link.connection, "--run-id", self._run_id, "--format", "json"
        )
        try:
            run = json.JSONDecoder().raw_decode(listed[listed.index("{") :])[0]["runs"][0]
        except (ValueError, LookupError):
            return f"the SuperLink no longer answers: {last_words}"
        if ended and not run["status"].startswith("finished"):
            return "the ServerApp died, perhaps killed for lack of memory"
        if "failed" in run["status"] and (root := root_exception("".join(self._tail))):
            return f"the Flower run failed: {root}"
        return f"the Flower run is {run['status']}: {run['status-details']}"

    def _flwr(self, *arguments: str) -> str:
        process = self._group.start(["flwr", *arguments], self._link.env, None)
        try:
            return process.communicate(timeout=30)[0]
        except subprocess.TimeoutExpired:
            return ""


def root_exception(log: str) -> str:
    """What began a log's last chain of tracebacks, whose end says only that there was an error."""
    before, *tracebacks = log.split("Traceback (most recent call last):\n")
    root = ""
    for traceback in tracebacks:
        if not re.search(r"(following exception|another exception occurred):\s*$", before):
            root = traceback
        before = traceback
    # It starts at the first line that is not indented, and ends at a blank one or a log's own.
    found = re.search(r"^\S.*?(?=\n\s*\n|\n[A-Z]+ ?: {3}|\Z)", root, re.DOTALL | re.MULTILINE)
    return " ".join(found[0].split())[:1000].rstrip(".") if found else ""


def source_files() -> dict[str, Path]:
    """The package's modules by their installed path, in a wheel, a checkout or a bundle."""
    package = Path(fedcmi_flwr.__file__).parent
    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    for name in ("strategies", "clients", "experiments"):
        folder = next(Path(r, name) for r in fedcmi_flwr.__path__ if Path(r, name).is_dir())
        files |= {f"{name}/{f.relative_to(folder).as_posix()}": f for f in folder.rglob("*.py")}
    return dict(sorted(files.items()))


def write_app(job: Job | None, folder: Path) -> Path:
    """The Flower app to submit. For real nodes it holds this package's code, and the job.

    A simulation imports the package from where it is installed, which has it compiled.
    """
    package = folder / "fedcmi_flwr"
    folder.mkdir(parents=True, exist_ok=True)
    if job:
        for name, file in source_files().items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_bytes(file.read_bytes())
        text = job.model_dump_json().encode()
        if len(zlib.compress(text, 1)) > LARGEST_JOB:
            raise InputError(
                "your code and the values that it uses take over 9 MiB, and Flower sends real "
                "nodes at most 10. Let it load its weights from a file that every node has."
            )
        (package / JOB_FILE.parent.name / JOB_FILE.name).write_bytes(text)
    components = {
        "serverapp": "fedcmi_flwr.server_app:app",
        "clientapp": "fedcmi_flwr.client_app:app",
    }
    project = {
        "project": {"name": "fedcmi-flwr", "version": fedcmi_flwr.__version__, "dependencies": []},
        "tool": {"flwr": {"app": {"publisher": "fedcmi", "components": components}}},
    }
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return folder
