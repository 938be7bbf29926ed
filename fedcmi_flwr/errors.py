"""The two ways in which fedcmi fails. Their messages are written for the user."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
# Control characters but the line feed; what reorders or breaks a line; bytes that were not UTF-8.
UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, *, lines: bool = True) -> str:
    r"""Escape all that a terminal would obey. To do so twice changes nothing more.

    Args:
        lines: Whether line feeds stay. A table's cell has none.

    >>> print(printable("\x1b[2Jsite\n1", lines=False))
    \x1b[2Jsite\n1
    """
    safe = UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
    return safe if lines else safe.replace("\n", r"\n")


class _ForUsers(Exception):
    def __str__(self) -> str:
        """Escape the message, which quotes users' files and may reach a terminal in a traceback."""
        return printable(super().__str__())


class InputError(_ForUsers, ValueError):
    """A study, file or argument cannot be used. The command exits with 2."""


class RunError(_ForUsers, RuntimeError):
    """Training failed after it had started. The command exits with 1."""


class NodeLostError(RunError):
    """A node's process or host went away. A new Flower run may well get past it."""


def explain(error: BaseException) -> str:
    """Describe someone else's exception, with the last line of the user's code that it passed."""
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(_STANDARD_LIBRARY)
        and {"site-packages", "dist-packages"}.isdisjoint(Path(frame.f_code.co_filename).parts)
        and not frame.f_globals.get("__name__", "").startswith("fedcmi_flwr")
    ]
    what = f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        what = f"it called sys.exit({error.code!r})"
    return what + "".join(places[-1:])


@contextmanager
def blaming(subject: str, kind: type[Exception] = InputError) -> Iterator[None]:
    """Run users' code. Even its `sys.exit(0)` is a failure, which must not pass for our success."""
    try:
        yield
    except (InputError, RunError):
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{subject}: {explain(error)}".removeprefix(": ")) from error
