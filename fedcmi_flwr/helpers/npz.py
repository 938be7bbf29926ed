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
from fedcmi_flwr.helpers.limits import check_memory, in_memory

# What zipfile and numpy raise for bytes that are not what they should be.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, KeyError, RuntimeError, ValueError),
    *(OverflowError, SyntaxError, TypeError, tokenize.TokenError),
)


def read_npz(file: Path, wanted: Iterable[str]) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Return those of the wanted arrays that a file has, and the names of all that it has."""
    try:
        with zipfile.ZipFile(file) as archive, in_memory(str(file), "Use fewer records."):
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            names = [name for name in dict.fromkeys(wanted) if name in members]
            check_memory(sum(members[name].file_size for name in names), str(file))
            return {name: _read(archive, members[name], file) for name in names}, list(members)
    except InputError:
        raise
    except DAMAGE:
        raise InputError(f"{file} is not an intact .npz file") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None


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
    """Return the size in an array's header. An empty array's sides count if they are absurd."""
    is_first = np.lib.format.read_magic(stream) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(stream)
    size = math.prod(shape) * dtype.itemsize
    return size or max(0, math.prod(side for side in shape if side) - 2**32)
