"""Timing a command, and watching the memory of all its processes."""

import contextlib
import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from fedcmi_flwr.engines.processes import KEEP_MEMORY

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Watched:
    started: float
    seconds: float
    memory: list[tuple[float, float]]  # (time, GiB)

    @property
    def peak(self) -> float:
        return max(size for _, size in self.memory)


def round_seconds(stamps: np.ndarray) -> float:
    """Return the mean round, but for the first, which warms up, and the last, which evaluates."""
    return float(stamps[-2] - stamps[0]) / (len(stamps) - 2)


def seconds(command: list[str | Path], *, threads: int | None = None) -> float:
    """Time a command, and take no share of the cores meanwhile."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        if subprocess.run(command, env=_environment(threads), stdout=log, stderr=log).returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()[-3000:]}\nfailed: {command}")
        return time.perf_counter() - start


def _environment(threads: int | None = None) -> dict[str, str]:
    """Return a command's variables. With `threads`, they also tune malloc as our engine does."""
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    return env | ({"OMP_NUM_THREADS": str(threads), **KEEP_MEMORY} if threads else {})


def watch(command: list[str | Path], *, every: float = 2) -> Watched:
    """Memory is the proportional set size, so libraries that processes share count once."""
    started, memory = time.time(), []
    process = subprocess.Popen(command, env=_environment(), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        total = 0
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(process.pid)
            for member in (root, *root.children(recursive=True)):
                info = member.memory_full_info()
                total += getattr(info, "pss", info.uss)
        memory.append((time.time(), total / 2**30))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(every)
    if process.returncode:
        raise SystemExit(f"failed: {command}")
    return Watched(started, time.time() - started, memory)
