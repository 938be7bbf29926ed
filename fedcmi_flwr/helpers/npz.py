"""Reading .npz files, and never unpickling one."""

import lzma
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import gib, in_memory
from fedcmi_flwr.helpers.machine import usable_memory

MAX_BYTES = 8 * 2**30
# What zipfile and numpy raise for bytes that are not what they should be.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, RuntimeError, ValueError),
    *(OverflowError, SyntaxError, TypeError, tokenize.TokenError),
)


def read_npz(file: Path, wanted: Iterable[str]) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Those of the wanted arrays that a user's file has, and the names of all that it has."""
    try:
        with zipfile.ZipFile(file) as archive, in_memory(str(file), "Use fewer records."):
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            found = {name: members[name] for name in wanted if name in members}
            check_arrays(sum(member.file_size for member in found.values()), str(file))
            return {name: _read(archive, found[name], file) for name in found}, list(members)
    except InputError:
        raise
    except DAMAGE:
        raise InputError(f"{file} is not an intact .npz file") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None


def check_arrays(size: int, subject: str) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{subject} holds more than {MAX_BYTES >> 30} GiB of arrays")
    if size > 2**26 and size > usable_memory():  # to ask takes longer than to read a small file
        raise InputError(f"{subject} holds {gib(size)} of arrays, more than this machine's memory")


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: Path) -> NDArray[Any]:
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
    """An empty array's sides count too where they are absurd, since a loop over one never ends."""
    is_first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    size = math.prod(shape) * dtype.itemsize
    return size or max(0, math.prod(side for side in shape if side) - 2**32)
