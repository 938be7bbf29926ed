"""Reading .npz files, and never unpickling one."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError

MAX_BYTES = 8 * 2**30
# What zipfile and numpy raise for bytes that are not what they should be.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError)


def read_npz(file: Path, wanted: Iterable[str]) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Those of the wanted arrays that a user's file has, and the names of all that it has."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            found = {name: members[name] for name in wanted if name in members}
            if sum(member.file_size for member in found.values()) > MAX_BYTES:
                raise InputError(f"{file} holds more than {MAX_BYTES >> 30} GiB of arrays")
            return {name: _read(archive, found[name], file) for name in found}, list(members)
    except InputError:
        raise
    except DAMAGE:
        raise InputError(f"{file} is not an intact .npz file") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: Path) -> NDArray[Any]:
    try:
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError:
        raise InputError(
            f"{file}: `{Path(member.filename).stem}` is damaged or holds pickled objects, which "
            "are never loaded. Save it as an array of numbers, or of text with `.astype(str)`."
        ) from None
