"""Starts processes so that none outlives the launcher, however the launcher ends.

Each process leads a session of its own, which its descendants stay in even when they are orphaned.
A small watcher holds the other end of a pipe from the launcher. When that closes, as it does on
SIGKILL too, the watcher kills those sessions and removes the scratch folder. A session is known by
its leader's id, which is free for a stranger once the leader is reaped, so it ends with its leader.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self

import psutil


class Log:
    """Where processes' output goes. It passes through here so that a full disk cannot stop them."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._early: list[str] = []  # from before the ledger was chosen

    def write_to(self, path: Path) -> None:
        self.path = path
        for line in self._early:
            self.write(line)

    def write(self, line: str) -> None:
        if self.path is None:
            self._early.append(line)
        elif "[uvicorn.access]" not in line:  # one for every poll
            with contextlib.suppress(OSError), self.path.open("a", encoding="utf-8") as file:
                file.write(plain(line))


def plain(line: str) -> str:
    """Without colours."""
    return re.sub(r"\x1b\[[\d;]*m", "", line)


def follow(process: "subprocess.Popen[str]", take: Callable[[str], None]) -> threading.Thread:
    """Hand each line of a process's output to `take`, in a thread that ends with the output."""

    def read() -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                take(line)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread


class _Leader(subprocess.Popen[str]):
    """Says when it has been reaped."""

    on_reaped: Callable[[int], None]

    def poll(self) -> int | None:
        if (status := super().poll()) is not None:
            self.on_reaped(self.pid)
        return status

    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        self.on_reaped(self.pid)
        return status


class ProcessGroup:
    def __init__(self) -> None:
        # Ray puts sockets under it, and a socket's path has at most about 100 characters.
        short = None if len(tempfile.gettempdir()) <= 16 else "/tmp"
        self.scratch = Path(tempfile.mkdtemp(prefix="fedcmi-", dir=short))
        self._children: dict[int, _Leader] = {}  # those not yet reaped
        self._watcher = subprocess.Popen(
            [sys.executable, "-P", __file__, self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
        )
        self._lock, self._has_ended = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def start(
        self, command: list[str], env: Mapping[str, str], log: Log | None
    ) -> "subprocess.Popen[str]":
        """Start one of this environment's programs, in a folder with nothing to import."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", os.defpath)])
        with self._lock:  # another thread may be ending the group
            if self._has_ended:
                raise ProcessLookupError("the group has ended")
            child = _Leader(
                command,
                env={**env, "PATH": path, "PYTHONUNBUFFERED": "1"},
                cwd=self.scratch,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                encoding="utf-8",
                errors="replace",
            )
            self._children[child.pid], child.on_reaped = child, self._end_session
            self._tell_watcher()
        if log:  # otherwise the caller reads the output
            follow(child, log.write)
        return child

    def _end_session(self, leader: int) -> None:
        with self._lock:
            if not self._has_ended and leader in self._children:
                del self._children[leader]
                kill_sessions([leader])
                self._tell_watcher()

    def _tell_watcher(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # someone has killed it
            print(*self._children, file=self._watcher.stdin, flush=True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._has_ended = True
            kill_sessions(self._children)
            with contextlib.suppress(BrokenPipeError):
                self._watcher.communicate("\n")
        for child in (self._watcher, *self._children.values()):
            child.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)  # in case the watcher was killed


def kill_sessions(sessions: Iterable[int]) -> None:
    """Kill without warning. Ledgers are written atomically, and nothing else needs to be kept."""
    wanted = set(sessions)
    while members := [process for process in psutil.process_iter() if _is_in(process, wanted)]:
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _is_in(process: psutil.Process, sessions: set[int]) -> bool:
    try:
        return os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


if __name__ == "__main__":
    kill_sessions(map(int, ["", *sys.stdin][-1].split()))  # each line names all that are left
    shutil.rmtree(sys.argv[1], ignore_errors=True)
