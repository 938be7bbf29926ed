"""Writing files so that neither a reader nor a full disk ever leaves half of one."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedcmi_flwr.errors import InputError

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]


@contextmanager
def together(kind: type[Exception] = InputError) -> Iterator[Opener]:
    """Open files that all take their names at the end, or after an error none does.

    A symbolic link is replaced, not followed. A failure raises `kind`, naming the file.
    """
    partials: dict[Path, Path] = {}

    @contextmanager
    def create(path: Path) -> Iterator[BinaryIO]:
        partials[path] = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
        with _naming(path, kind), partials[path].open("xb") as file:
            if path.is_file():
                with suppress(OSError):  # not every file system has modes
                    shutil.copymode(path, partials[path])
            yield file
            file.flush()
            os.fsync(file.fileno())

    try:
        yield create
        for path, partial in partials.items():
            with _naming(path, kind):
                partial.replace(path)
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


@contextmanager
def atomic(path: Path, kind: type[Exception] = InputError) -> Iterator[BinaryIO]:
    """Open a file that the user named. A link is followed, and a pipe or device written as is."""
    with _naming(path, kind):
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        if path.exists():
            path.open("ab").close()  # a rename would pass over a file's protection
    with together(kind) as create, create(Path(os.path.realpath(path))) as file:
        yield file


@contextmanager
def _naming(path: Path, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror or error}") from None
