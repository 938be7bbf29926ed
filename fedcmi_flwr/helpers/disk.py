"""Reading and writing files: never half of one, never unpickled, and private to their owner."""

import lzma
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import check_memory, in_memory

LONGEST_NAME, LONGEST_PATH = 255, 4000  # in bytes, a little under what file systems take
Opener = Callable[[Path], AbstractContextManager[BinaryIO]]
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
PARTIAL = ".*.partial"  # matches what a killed writer may leave
# What zipfile and numpy raise for bytes that are not what they should be.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, RuntimeError, ValueError),
    *(OverflowError, SyntaxError, TypeError, tokenize.TokenError),
)


def usable_path(text: str | Path, subject: str) -> Path:
    """Return the path with its `~` expanded, or refuse one that no file system could hold."""
    with suppress(RuntimeError, ValueError):  # an unknown user's home, or no name in this encoding
        path = Path(text).expanduser()
        name = bytes(path)
        longest = max(map(len, name.split(os.sep.encode())))
        if b"\0" not in name and longest <= LONGEST_NAME and len(name) <= LONGEST_PATH:
            return path
    raise InputError(f"{subject}: {str(text)!r:.80} cannot be a file's name")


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


def read_npz(file: Path, wanted: Iterable[str]) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Return those of the wanted arrays that a file has, and the names of all that it has."""
    try:
        with zipfile.ZipFile(file) as archive, in_memory(str(file), "Use fewer records."):
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            names = [name for name in dict.fromkeys(wanted) if name in members]
            check_memory(sum(members[name].file_size for name in names), str(file))
            return {name: _read_array(archive, members[name], file) for name in names}, list(
                members
            )
    except InputError:
        raise
    except DAMAGE:
        raise InputError(f"{file} is not an intact .npz file") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: Path) -> NDArray[Any]:
    try:
        with archive.open(member) as stream:
            if _declared_bytes(stream) > member.file_size:
                raise ValueError("numpy would make room for it before it saw that it is not there")
            stream.seek(0)
            return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError:
        raise InputError(
            f"{file}: `{Path(member.filename).stem}` is damaged or holds pickled objects, which "
            "are never loaded. Save it as an array of numbers, or of text with `.astype(str)`."
        ) from None


def _declared_bytes(stream: IO[bytes]) -> int:
    """Return the size in an array's header. An empty array's sides count if they are absurd."""
    is_first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    size = math.prod(shape) * dtype.itemsize
    return size or max(0, math.prod(side for side in shape if side) - 2**32)
