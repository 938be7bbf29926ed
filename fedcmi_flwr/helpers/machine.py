"""The cores and memory that this process may use, and the refusal of what does not fit.

In a container they are not the host's. Ray and joblib read only the topmost cgroup, so they miss
the limits that Slurm and systemd set.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import psutil

from fedcmi_flwr.errors import InputError, NodeLostError

PROCESS = Path("/proc/self")
# On a CPU torch has no class of error for it, and a node's error arrives as text.
_NO_MEMORY = re.compile(
    "MemoryError|(out of|not enough|can't allocate|cannot allocate) memory|bad_alloc"
    "|size calculation overflowed",
    re.IGNORECASE,
)


def usable_cores() -> int:
    """Return the cores. A quota is rounded down, as a throttled thread keeps the others waiting."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        share = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(share) == 2:  # a period alone means that there is no quota
            cores.append(share[0] // share[1])
    return max(1, min(cores))


def usable_memory() -> int:
    """Return the memory, in bytes."""
    files = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [limit for group in _cgroups("memory") for limit in _numbers(group, *files)]
    return min([psutil.virtual_memory().total, *limits])


def gib(size: float) -> str:
    """Format a number of bytes in GiB."""
    return f"{size / 2**30:,.3g} GiB"


def check_memory(size: int, subject: str, remedy: str = "Use fewer or smaller records.") -> None:
    """Refuse data of `size` bytes if this machine cannot hold it beside one working copy."""
    if size > 2**26 and 2 * size > usable_memory():  # to ask takes longer than to read a small file
        raise InputError(
            f"{subject} takes {gib(size)}, over half of this machine's memory of "
            f"{gib(usable_memory())}. {remedy}"
        )


def lacks_memory(error: Exception) -> bool:
    """Return whether an allocation was refused, in a process that lives on."""
    if isinstance(error, RuntimeError) and not isinstance(error, NodeLostError):
        return bool(_NO_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


@contextmanager
def in_memory(subject: str, remedy: str) -> Iterator[None]:
    """Refuse the input as too large if work before training runs out of memory."""
    try:
        yield
    except Exception as error:
        if not lacks_memory(error):
            raise
        raise InputError(f"{subject} does not fit in this machine's memory. {remedy}") from error


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, v1 and v2, and of their parents."""
    mounts = [line.split() for line in _text(PROCESS / "mountinfo").splitlines()]
    for line in _text(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for _, _, _, root, folder, *rest in mounts:
            kind, options = rest[rest.index("-") + 1], rest[-1].split(",")
            v1 = kind == "cgroup" and controller in options and controller in controllers.split(",")
            if v1 or (kind == "cgroup2" and not controllers):
                # A container may see only its own part of the tree, mounted as the whole.
                group = PurePosixPath(path)
                group = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
                yield from (Path(folder, part) for part in (group, *group.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """Read the numbers in these files, without "max" and -1, which stand for no limit."""
    return [int(word) for name in files for word in _text(folder / name).split() if word.isdigit()]


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
