"""Standard output and error that cannot stop a study, whoever writes to them."""

import errno
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from fedcmi_flwr.errors import RunError
from fedcmi_flwr.helpers.text import printable

NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)  # the last is Windows's word for it


class _Forgiving(io.FileIO):
    """Drops what cannot be written, and remembers why."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            return len(data)


@contextmanager
def safe_streams() -> Iterator[None]:
    """A reader that has seen enough, as `head` does, is no error.

    Output lost in another way, as to a full disk, is one when the work is done. Warnings of
    libraries, which may quote names, are made printable.
    """
    format_warning = warnings.formatwarning
    with ExitStack() as undo:
        undo.callback(setattr, warnings, "formatwarning", format_warning)
        warnings.formatwarning = lambda *given, **named: printable(format_warning(*given, **named))
        output = _forgive(sys.stdout, redirect_stdout, undo)
        _forgive(sys.stderr, redirect_stderr, undo)
        yield
    if output and output.failure and output.failure.errno not in NO_READER:
        raise RunError(f"cannot write to standard output: {output.failure.strerror}")


def _forgive(stream: TextIO | None, redirect: Any, undo: ExitStack) -> _Forgiving | None:
    # A notebook's stream has no pipe behind it, and a terminal cannot be closed by its reader.
    is_original = stream is sys.__stdout__ or stream is sys.__stderr__
    if stream is None or not is_original or stream.isatty():
        return None
    with suppress(OSError):
        stream.flush()
    file = _Forgiving(stream.fileno(), "w", closefd=False)
    text = io.TextIOWrapper(
        io.BufferedWriter(file), stream.encoding, "backslashreplace", line_buffering=True
    )
    undo.enter_context(redirect(text))
    undo.callback(text.flush)
    return file
