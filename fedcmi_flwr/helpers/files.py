"""Writing files so that neither a reader nor a full disk ever leaves half of one.

What fedcmi writes can give records away, so a new file is readable by its owner alone.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedcmi_flwr.errors import InputError

Opener = Callable[[Path], AbstractContextManager[BinaryIO]]
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
PARTIAL = ".*.partial"  # matches what a killed writer may leave


@contextmanager
def together(error_type: type[Exception] = InputError) -> Iterator[Opener]:
    """Open files that all take their names at the end, or after an error none does.

    A file that is replaced keeps its permissions. A symbolic link is replaced, not followed.
    A failure raises `error_type`, naming the file.
    """
    partials: dict[Path, Path] = {}

    @contextmanager
    def create(path: Path) -> Iterator[BinaryIO]:
        partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
        partials[path] = partial
        with _naming(path, error_type), open(partial, "x+b", opener=_open_privately) as file:
            if path.is_file():
                with suppress(OSError):  # not every file system has modes
                    shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())

    try:
        yield create
        for path, partial in partials.items():
            with _naming(path, error_type):
                partial.replace(path)
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


@contextmanager
def atomic(path: Path, error_type: type[Exception] = InputError) -> Iterator[BinaryIO]:
    """Open one file to replace. A link is followed, and a pipe or a device is written as it is."""
    with _naming(path, error_type):
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        if path.exists():
            path.open("ab").close()  # a rename would pass over a file's protection
    with together(error_type) as create, create(Path(os.path.realpath(path))) as file:
        yield file


def make_private_folder(path: Path, error_type: type[Exception] = InputError) -> None:
    """Make a folder that only its owner can enter, unless it exists."""
    with _naming(path, error_type):
        path.mkdir(PRIVATE_FOLDER, exist_ok=True)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, PRIVATE_FILE)


@contextmanager
def _naming(path: Path, error_type: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise error_type(f"cannot write {path}: {error.strerror or error}") from None
