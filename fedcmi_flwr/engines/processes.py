"""Starts processes so that none outlives the launcher, however the launcher ends.

Each process leads a session of its own, which its descendants stay in even when they are orphaned.
A small watcher holds the other end of a pipe from the launcher. When that closes, as it does on
SIGKILL too, the watcher kills those sessions and removes the scratch folder. A session is known by
its leader's id, which is free for a stranger once the leader is reaped, so it ends with its leader.
"""

import contextlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Self

import psutil

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# glibc hands large blocks back to the system, and training would fault them in again every step.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**28), "MALLOC_TRIM_THRESHOLD_": str(2**29)}


class ProcessGroup:
    """Processes and a private scratch folder, made inside `parent`, that all end together."""

    def __init__(self, parent: Path | None = None) -> None:
        # Ray puts sockets under it, and a socket's path has at most about 100 characters.
        if parent is None and os.name == "posix" and len(tempfile.gettempdir()) > 16:
            parent = Path("/tmp")
        self.scratch = Path(tempfile.mkdtemp(prefix="fedcmi-", dir=parent))
        self._leaders: set[int] = set()
        self._lock = threading.Lock()
        self._watcher = subprocess.Popen(
            [sys.executable, "-P", __file__, self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def start(
        self, command: list[str], env: Mapping[str, str], log: Path | None, stdin: int | None = None
    ) -> "subprocess.Popen[str]":
        """Start a program in the scratch folder. Without a `log`, the caller reads its output."""
        path = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", os.defpath)])
        child = subprocess.Popen(
            command,
            env={**env, "PATH": path, "PYTHONUNBUFFERED": "1"},
            cwd=self.scratch,
            stdin=stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        )
        with self._lock:
            self._leaders.add(child.pid)
            self._tell_watcher()
        threading.Thread(target=self._end_session_after, args=[child], daemon=True).start()
        if log:
            threading.Thread(target=_copy_output, args=[child, log], daemon=True).start()
        return child

    def _end_session_after(self, child: "subprocess.Popen[str]") -> None:
        child.wait()
        with self._lock:
            if child.pid in self._leaders:
                kill_sessions([child.pid])
                self._leaders.remove(child.pid)
                self._tell_watcher()

    def _tell_watcher(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # someone has killed it
            print(*self._leaders, file=self._watcher.stdin, flush=True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            kill_sessions(self._leaders)
            self._leaders.clear()
        with contextlib.suppress(BrokenPipeError):
            self._watcher.communicate("\n")
        shutil.rmtree(self.scratch, ignore_errors=True)  # in case the watcher was killed


def flower_environment(scratch: Path) -> dict[str, str]:
    """Return the user's environment, in which Flower reports to nobody and writes to `scratch`."""
    # A user's `module:build` must be found wherever the launcher found it.
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    private = {"FLWR_HOME": str(scratch / "flwr"), "RAY_TMPDIR": str(scratch), "PYTHONPATH": path}
    return {**KEEP_MEMORY, **os.environ, **QUIET, **private}


def ray_environment(address: str | None) -> dict[str, str]:
    """Return the variables that join a cluster, or else start a Ray that only we can use."""
    if address:
        return {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    return {
        "RAY_ADDRESS": "local",  # otherwise Ray joins any cluster that it finds on this machine
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def append_to_log(log: Path, line: str) -> str:
    """Append a line without its colours, and return it so. A full disk must not stop a process."""
    line = re.sub(r"\x1b\[[\d;]*m", "", line)
    with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
        file.write(line)
    return line


def _copy_output(child: "subprocess.Popen[str]", log: Path) -> None:
    assert child.stdout
    with child.stdout:
        for line in child.stdout:
            if "[uvicorn.access]" not in line:  # one for every poll
                append_to_log(log, line)


def kill_sessions(sessions: Collection[int]) -> None:
    """Kill without warning. Ledgers are written atomically, and nothing else needs to be kept."""
    while sessions and (members := [p for p in psutil.process_iter() if _is_in(p, sessions)]):
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)


def _is_in(process: psutil.Process, sessions: Collection[int]) -> bool:
    try:
        return os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False


if __name__ == "__main__":
    last_line = ["", *sys.stdin][-1]  # each names all the sessions that are left
    kill_sessions(set(map(int, last_line.split())))
    shutil.rmtree(sys.argv[1], ignore_errors=True)
