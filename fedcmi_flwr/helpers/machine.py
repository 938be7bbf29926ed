"""The cores and memory that this process may use, which in a container are not the host's.

Ray and joblib read only the topmost cgroup, so they miss the limits that Slurm and systemd set.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """A quota is rounded down, since a throttled thread keeps all the others waiting."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        share = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(share) == 2:  # a period alone means that there is no quota
            cores.append(share[0] // share[1])
    return max(1, min(cores))


def usable_memory() -> int:
    """In bytes."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [limit for group in _cgroups("memory") for limit in _numbers(group, *files)]
    return min([psutil.virtual_memory().total, *limits])


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, v1 and v2, and of their parents, which bind it too."""
    mounts = [line.split() for line in _text(PROCESS / "mountinfo").splitlines()]
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for _, _, _, root, folder, *rest in mounts:
            kind, options = rest[rest.index("-") + 1], rest[-1].split(",")
            v1 = kind == "cgroup" and controller in options and controller in controllers.split(",")
            if v1 or (kind == "cgroup2" and not controllers):
                # A container may see only its own part of the tree, mounted as the whole.
                own = PurePosixPath(path)
                own = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
                yield from (Path(folder, part) for part in (own, *own.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """Without "max" and -1, which stand for no limit."""
    return [int(word) for name in files for word in _text(folder / name).split() if word.isdigit()]


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text(errors="replace")
    return ""
