"""Files that are made from a ledger. fedcmi replaces only what it wrote itself."""

import io
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.digests import file_digest
from fedcmi_flwr.helpers.disk import Opener, atomic, make_private_folder, together
from fedcmi_flwr.ledger.migration import unlisted_report_files
from fedcmi_flwr.ledger.store import CHECKPOINT, LOCK, LOG, MANIFEST, SITES

WRITTEN = ".report-files"  # the digest and name of each file that a report wrote, a line each
_FIXED_NAMES = MANIFEST, SITES, CHECKPOINT, LOCK, LOG, WRITTEN, "report.html", "tables.tex"
_LEDGER_PART = re.compile(
    "|".join([*map(re.escape, _FIXED_NAMES), r"figures|[^/]+\.csv", "(runs|models)(/point-.*)?"]),
    re.IGNORECASE,
)


def check_outside_ledgers(file: Path) -> None:
    """Refuse a path that is, or would become, part of any ledger."""
    for path in file.absolute(), Path(os.path.realpath(file)):
        for folder in path.parents:
            if _LEDGER_PART.fullmatch(path.relative_to(folder).as_posix()) and _is_ledger(folder):
                raise InputError(f"{file} is part of the ledger {folder}. Name another path.")


def write_arrays(file: Path, arrays: Mapping[str, Any], kind: str) -> None:
    """Write an .npz that is marked as fedcmi's. It may replace only an earlier one of its kind."""
    check_outside_ledgers(file)
    mark = f"fedcmi {kind}".encode()
    if os.path.isfile(file) and file.stat().st_size and _comment(file) != mark:  # noqa: PTH113
        raise InputError(
            f"{file} exists, and is not {kind} that fedcmi wrote. Name another file, or delete it."
        )
    content = io.BytesIO()
    np.savez_compressed(content, allow_pickle=False, **arrays)
    with zipfile.ZipFile(content, "a") as archive:
        archive.comment = mark
    with atomic(file) as stream:
        stream.write(content.getbuffer())


class ReportFolder:
    """A folder in which a report is written: all of it, or nothing.

    The folder lists what the last report wrote. Those files are replaced or removed. Any other
    file, or one that has been edited since, is the user's, and a report that needs its name stops.

    Example:
        with ReportFolder.open(path) as folder, folder.create("results.csv") as file:
            file.write(content)
    """

    def __init__(self, path: Path, opener: Opener, replaceable: dict[str, str]) -> None:
        self.path, self._opener, self._replaceable = path, opener, replaceable
        self._written: dict[str, str] = {}

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["ReportFolder"]:
        make_private_folder(path)
        make_private_folder(path / "figures")
        replaceable = _unchanged_files(path)
        with together() as opener:
            folder = cls(path, opener, replaceable)
            yield folder
            # This is listed before any file is renamed, so that a kill leaves none unknown.
            _write_list(path, [*replaceable.items(), *folder._written.items()])
        for stale in replaceable.keys() - folder._written.keys():
            (path / stale).unlink(missing_ok=True)
        _write_list(path, list(folder._written.items()))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """Open one of the report's files, by its path in the folder."""
        file = self.path / name
        if os.path.lexists(file) and name not in self._replaceable:
            raise InputError(
                f"the report would replace {file}, which fedcmi did not write as it is now. "
                "Move or delete that file, and run `fedcmi report`."
            )
        with self._opener(file) as stream:
            yield stream
            stream.flush()
            self._written[name] = file_digest(stream.name)


def _unchanged_files(folder: Path) -> dict[str, str]:
    """Return the digests, by name, of the listed files that are still as they were written."""
    if not (folder / WRITTEN).is_file():
        return {name: file_digest(folder / name) for name in unlisted_report_files(folder)}
    unchanged = {}
    for line in (folder / WRITTEN).read_text(encoding="utf-8", errors="replace").splitlines():
        digest, _, name = line.partition(" ")
        file = folder / name
        is_inside = re.fullmatch(r"(figures/)?\w[\w.=-]*", name)
        if is_inside and file.is_file() and file_digest(file) == digest:
            unchanged[name] = digest
    return unchanged


def _write_list(folder: Path, files: list[tuple[str, str]]) -> None:
    with together() as create, create(folder / WRITTEN) as stream:
        stream.write("".join(f"{digest} {name}\n" for name, digest in files).encode())


def _comment(file: Path) -> bytes | None:
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(file) as archive:
        return archive.comment
    return None


def _is_ledger(folder: Path) -> bool:
    """Also true of one whose manifest is damaged, but not of another program's manifest."""
    with suppress(OSError):
        return (folder / "runs/point-0").is_dir() or b'"panels"' in (folder / MANIFEST).read_bytes()
    return False
