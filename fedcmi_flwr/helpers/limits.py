"""A size's limit, and the refusal of what goes past it. `docs/limits.md` states them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedcmi_flwr.errors import InputError

LONGEST_NAME, LONGEST_PATH = 255, 4000  # in bytes, a little under what file systems take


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


def lacks_memory(error: Exception) -> bool:
    """On a CPU, torch has no class of error for it."""
    words = "can't allocate memory", "not enough memory", "size calculation overflowed"
    is_torchs = type(error) is RuntimeError and any(own in str(error) for own in words)
    return is_torchs or isinstance(error, MemoryError)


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
