"""Changing what a process has only one of, and putting it back: generators, streams, collector."""

import errno
import gc
import io
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

import numpy as np

from fedcmi_flwr.errors import RunError, printable

NO_READER = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)  # the last is Windows's word for it

_turn = threading.RLock()


def _release_in_fork() -> None:
    """Make a new lock, since a fork lacks the thread that may hold the old one."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_fork)


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Make threads take turns: a process has only one set of generators, streams and settings."""
    with _turn:
        yield


@contextmanager
def seeded(seed: int, device: Any = None) -> Iterator[None]:
    """Seed the generators of `random`, numpy, torch and a device, and restore them afterwards."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):  # whoever can draw from it has imported it
            gpus = [device] if device and device.type == "cuda" else []
            undo.enter_context(torch.random.fork_rng(gpus))
        reseed(seed, device)
        yield


def reseed(seed: int, device: Any = None) -> None:
    """Seed the generators again within `seeded`, which costs much less than to enter it again."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if device and device.type == "cuda":
            torch.cuda.manual_seed(seed)


@contextmanager
def quickly() -> Iterator[None]:
    """Pause garbage collection, which takes a fifth of the time of importing a large library."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
    """Keep a failed write to standard output or error from stopping a study.

    A reader that has seen enough, as `head` does, is no error. Output lost in another way, as to a
    full disk, raises RunError when the work is done. Libraries' warnings are made printable.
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
