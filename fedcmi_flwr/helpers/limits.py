"""A size's limit, and the refusal of what goes past it. `docs/limits.md` states them all."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedcmi_flwr.errors import InputError, NodeLostError
from fedcmi_flwr.helpers.machine import usable_memory

LONGEST_NAME, LONGEST_PATH = 255, 4000  # in bytes, a little under what file systems take
# On a CPU torch has no class of error for it, and a node's error arrives as text.
_NO_MEMORY = re.compile(
    "MemoryError|(out of|not enough|can't allocate|cannot allocate) memory|bad_alloc"
    "|size calculation overflowed",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Limit:
    most: float
    unit: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{spelled(self.most)} {self.unit}".strip()

    def check(self, size: float, subject: str) -> None:
        if size > self.most:
            found = f"{subject}: at most {self}, not {spelled(size)}."
            raise InputError(f"{found} {self.remedy}".strip())


def spelled(number: float) -> str:
    """With commas, or as a power where there would be too many to count."""
    if number < 10**10:
        return f"{number:,}"
    return f"{number:.3g}".replace("e+", "e") if number < 1e308 else "1e308 or more"


def gib(size: float) -> str:
    return f"{size / 2**30:,.3g} GiB"


def check_memory(size: int, subject: str, remedy: str = "Use fewer or smaller records.") -> None:
    """Refuse data of `size` bytes if this machine cannot hold it beside one working copy."""
    if size > 2**26 and 2 * size > usable_memory():  # to ask takes longer than to read a small file
        raise InputError(
            f"{subject} takes {gib(size)}, over half of this machine's memory of "
            f"{gib(usable_memory())}. {remedy}"
        )


def lacks_memory(error: Exception) -> bool:
    """Whether an allocation was refused, in a process that lives on."""
    is_told = isinstance(error, RuntimeError) and not isinstance(error, NodeLostError)
    return isinstance(error, MemoryError) or bool(is_told and _NO_MEMORY.search(str(error)))


@contextmanager
def in_memory(subject: str, remedy: str) -> Iterator[None]:
    """For work before training, where to run out of memory means that the input is too large."""
    try:
        yield
    except Exception as error:
        if not lacks_memory(error):
            raise
        raise InputError(f"{subject} does not fit in this machine's memory. {remedy}") from error


def usable_path(text: str | Path, subject: str) -> Path:
    """The path with its `~` expanded, if the system could hold a file of that name."""
    try:
        path = Path(text).expanduser()
        sizes = [len(bytes(Path(part))) for part in path.parts]
    except (RuntimeError, ValueError):  # an unknown user's home, or no name in this encoding
        raise InputError(f"{subject}: {str(text)!r:.80} cannot be a file's name") from None
    if "\0" in str(text) or max(sizes, default=0) > LONGEST_NAME or len(bytes(path)) > LONGEST_PATH:
        raise InputError(
            f"{subject}: {str(text)!r:.80} cannot be a file's name, which has no NUL and at most "
            f"{LONGEST_NAME} bytes, or {LONGEST_PATH:,} with its folders"
        )
    return path
