"""A process that imports an app's libraries once, and forks for each task.

It never imports the app itself. So no global, cache or thread passes from one run to the next, and
a run still starts in milliseconds. It ends with its launcher, and takes its forks and files along.
"""

import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NoReturn

from fedcmi_flwr.errors import InputError, RunError

_IN_HOST, _IN_FORK = b"h", b"f"
_KEPT_OUTPUT = 2**16  # bytes, from the end of what a task printed
_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # otherwise, asking for a GPU makes it unusable in forks
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
}


class Stop(BaseException):
    """Ends a task with a message for the user. The app's `except Exception` cannot swallow it."""


@dataclass(frozen=True)
class Libraries:
    """The modules that an app imports, and the variables that it sets before it does."""

    modules: tuple[str, ...] = ("fedcmi_flwr.apps.preflight",)  # and with it, Flower
    environment: Mapping[str, str] = field(default_factory=dict)

    def load(self) -> None:
        os.environ.update(self.environment)
        for name in self.modules:
            if name not in sys.modules:
                with suppress(Exception):  # it is then imported when the app gets to it
                    importlib.import_module(name)
        gc.freeze()  # or each fork would copy the pages that its collector visits


@dataclass(frozen=True)
class Task:
    """A function to call in a fork, whose working folder is empty and is removed afterwards."""

    function: Callable[[], Any]
    libraries: Libraries = field(default_factory=Libraries)
    environment: Mapping[str, str] = field(default_factory=dict)
    interactive: bool = False  # whether it has the terminal


@dataclass(frozen=True)
class Reply:
    value: Any = None
    failure: str = ""
    output: str = ""
    folder: Path | None = None  # where the task worked


class Host:
    """The launcher's end. Threads may call it at once."""

    def __init__(self, threads: int) -> None:
        if not hasattr(os, "fork"):
            raise InputError("fedcmi cannot run a Flower app on Windows. Use WSL.")
        limits = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
        path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        environment = os.environ | _ENVIRONMENT | dict.fromkeys(limits, str(threads))
        self._loaded: Libraries | None = None
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as h; h.serve({theirs.fileno()})"],
                env=environment | {"PYTHONPATH": path},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def call(self, task: Task) -> Reply:
        # On macOS a process cannot fork once it has used the system's frameworks.
        if sys.platform == "linux" and task.libraries != self._loaded:
            self._loaded = task.libraries
            self._send(_IN_HOST, Task(task.libraries.load))
        return self._send(_IN_FORK, task)

    def _send(self, where: bytes, task: Task) -> Reply:
        ours, theirs = Pipe()
        try:
            with ours:
                with theirs:
                    socket.send_fds(self._control, [where], [theirs.fileno()])
                ours.send(task)
                return ours.recv()
        except (EOFError, OSError):
            return Reply(
                failure="the app's process died, by a crash in a library or for lack of memory. "
                "With --nodes 1 there is one run at a time, and its output is shown."
            )

    def close(self) -> None:
        self._control.close()
        self._process.wait()


def serve(descriptor: int) -> NoReturn:
    """Take pipes from the launcher, with a task in each, until the launcher has gone."""
    scratch = tempfile.mkdtemp(prefix="fedcmi-")
    os.chdir(scratch)
    control, forks = socket.socket(fileno=descriptor), set[int]()
    try:
        while True:
            where, descriptors, *_ = socket.recv_fds(control, 1, 1)
            if not where:
                break
            os.set_inheritable(descriptors[0], False)
            forks = {pid for pid in forks if not os.waitpid(pid, os.WNOHANG)[0]}
            with Connection(descriptors[0]) as pipe:
                if where == _IN_HOST:
                    with _captured_output():
                        pipe.send(Reply(pipe.recv().function()))
                elif pid := os.fork():
                    forks.add(pid)
                else:
                    control.close()
                    _serve_in_fork(pipe, Path(tempfile.mkdtemp(dir=scratch)))
    finally:
        for pid in forks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # with whatever the app has started
    raise SystemExit


def _serve_in_fork(pipe: Connection, folder: Path) -> NoReturn:
    try:
        reply = _perform(pipe.recv(), folder)
        shutil.rmtree(folder, ignore_errors=True)
        pipe.send(reply)
    finally:
        os._exit(0)


def _perform(task: Task, folder: Path) -> Reply:
    os.chdir(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    os.environ.update(task.environment)
    if not task.interactive:
        os.environ["PYTHONBREAKPOINT"] = "0"
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    value, failure = None, ""
    with _captured_output(() if task.interactive else (1, 2)) as output:
        try:
            task.libraries.load()
            value = task.function()
        except (Stop, InputError, RunError) as error:
            failure = str(error)
        except BaseException as error:
            failure = f"the app failed.\n{format_traceback(error)}"
        output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT_OUTPUT))
        return Reply(value, failure, output.read().decode(errors="replace"), folder)


@contextmanager
def _captured_output(descriptors: Sequence[int] = (1, 2)) -> Iterator[IO[bytes]]:
    """Send standard output and error to a temporary file, also those of compiled libraries."""
    with tempfile.TemporaryFile() as file, ExitStack() as undo:
        for descriptor in descriptors:
            undo.callback(os.close, original := os.dup(descriptor))
            undo.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        yield file


def format_traceback(error: BaseException) -> str:
    """Format an exception with its traceback, less the frames of this package."""
    trace = traceback.TracebackException.from_exception(error)
    here = Path(__file__).parent
    trace.stack[:] = [frame for frame in trace.stack if Path(frame.filename).parent != here]
    return "".join(trace.format()).rstrip()
