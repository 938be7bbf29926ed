"""Reading and writing the ledger's folder."""

import io
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.digests import file_digest
from fedcmi_flwr.helpers.disk import (
    DAMAGE,
    PARTIAL,
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    make_private_folder,
    together,
)
from fedcmi_flwr.ledger.manifest import Manifest, PointEntry
from fedcmi_flwr.ledger.rebuilding import run_files, why_not_rebuilt
from fedcmi_flwr.ledger.runs import Run

MANIFEST, CHECKPOINT, LOCK, LOG = "manifest.json", "checkpoint.npz", ".lock", "flower.log"
SITES = "sites.npz"  # what real nodes summed over their runs: see `results/site_sums.py`
PILOT = "pilot"  # the ledger of a tuned study's pilot runs, which come before its own
_PARTS = "checkpoint-*.npz"  # of a stack that was divided, which wait for their turn
_REBUILDS = "Repeat the `fedcmi run` command with --out {}, which rebuilds it from the runs."


class DamagedError(InputError):
    """A ledger's file is lost or damaged, and `fedcmi run` may be able to write it again."""


@dataclass(frozen=True)
class Checkpoint:
    """A stack between two rounds."""

    runs: list[tuple[int, int]]  # (point, run). The file calls them "members"
    round: int
    arrays: dict[str, NDArray[Any]]


class Ledger:
    """A ledger opened for reading, which is safe while another process writes to it."""

    def __init__(self, path: str | os.PathLike[str], manifest: Manifest | None = None) -> None:
        self.path = Path(path)
        self.manifest = manifest or self._stored_manifest()

    def _stored_manifest(self) -> Manifest:
        file = self.path / MANIFEST
        if not file.is_file():
            raise self._lost(f"{self.path} is not a ledger: it has no {MANIFEST}")
        content = _read(file)
        try:
            return Manifest.from_json(content.read().decode())
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._lost(f"{file} is damaged: {error!r:.200}") from None

    def _lost(self, problem: str) -> DamagedError:
        advice = f". {_REBUILDS.format(self.path)}" if run_files(self.path) else ""
        return DamagedError(problem + advice)

    @staticmethod
    def find(path: str | os.PathLike[str]) -> "Ledger | None":
        """None where there is no intact manifest."""
        try:
            return Ledger(path)
        except DamagedError:
            return None

    @staticmethod
    def rebuilt(path: Path, manifest: Manifest) -> "Ledger":
        """A ledger whose manifest is lost, if its runs are of this one's study."""
        if problem := why_not_rebuilt(path, manifest):
            raise InputError(f"{path} has no intact {MANIFEST}. {problem}")
        return Ledger(path, manifest)

    @staticmethod
    def is_free(path: Path) -> bool:
        """Whether a new ledger can begin there."""
        names = (file.name for file in path.iterdir()) if path.is_dir() else ()
        ours = (LOG, PILOT) if (path / PILOT / LOG).exists() else (LOG,)
        return not path.is_file() and all(name.startswith(".") or name in ours for name in names)

    @property
    def digest(self) -> str:
        """Tells whether two hosts see the same ledger."""
        return file_digest(self.path / MANIFEST)

    def run_file(self, point: int, run: int) -> Path:
        return self.path / "runs" / f"point-{point}" / f"run-{run:05d}.npz"

    def model_file(self, point: int, run: int) -> Path:
        return self.path / "models" / f"point-{point}" / f"run-{run:05d}.npz"

    def finished(self, point: int) -> list[int]:
        folder = self.run_file(point, 0).parent
        return sorted(int(file.stem[4:]) for file in folder.glob("run-?????.npz"))

    def run(self, point: int, run: int) -> Run:
        """Read one finished run."""
        file = self.run_file(point, run)
        content = _read(file)
        try:
            with np.load(content, allow_pickle=False) as arrays:
                stored = Run.from_arrays(arrays)
        except DAMAGE:
            raise DamagedError(
                f"{file} is damaged. Repeat the `fedcmi run` command to redo that run."
            ) from None
        if stored.index != run or stored.digest not in ("", self.manifest.points[point].digest):
            raise InputError(
                f"{file} belongs to another study or run. Move it away, and repeat the "
                "`fedcmi run` command."
            )
        return stored

    def why_diverged(self, point: int, run: int) -> str:
        """Empty if it did not, or if its file is damaged."""
        try:
            return self.run(point, run).diverged
        except DamagedError:
            return ""

    def runs(self, point: int) -> list[Run]:
        """A point's finished runs in order, diverged ones included."""
        return [self.run(point, run) for run in self.finished(point)]

    @cached_property
    def site_sums(self) -> dict[str, NDArray[Any]]:
        """The arrays of its `SITES` file. There are none if its runs hold each record's loss."""
        if not (self.path / SITES).is_file():
            return {}
        try:
            with np.load(_read(self.path / SITES), allow_pickle=False) as arrays:
                return dict(arrays)
        except DAMAGE:
            problem = f"{self.path / SITES} is damaged. Repeat the `fedcmi run` command."
            raise DamagedError(problem) from None

    def checkpoint_runs(self) -> list[tuple[int, int]]:
        """The runs of the unfinished stack, if there is one."""
        try:
            with np.load(self.path / CHECKPOINT, allow_pickle=False) as file:
                return [(point, run) for point, run in file["members"].tolist()]
        except (*DAMAGE, OSError):
            return []


class LedgerWriter(Ledger):
    """A ledger whose lock this process holds. Get one from `LedgerWriter.open`."""

    @classmethod
    @contextmanager
    def open(
        cls, path: Path, manifest: Manifest, merge: Callable[[Ledger], Manifest]
    ) -> Iterator["LedgerWriter"]:
        """Create the ledger, or reopen it with the manifest that `merge` makes of it.

        One whose manifest is lost gets this `manifest`, if its runs are of that study.
        """
        with cls.locked(path):
            if existing := Ledger.find(path):
                manifest = merge(existing)
            elif not cls.is_free(path):
                manifest = merge(Ledger.rebuilt(path, manifest))
                for file in _checkpoints(path):  # they do not say which study they belong to
                    file.unlink()
            _write_manifest(path, manifest)
            yield cls(path)

    @staticmethod
    @contextmanager
    def locked(path: Path) -> Iterator[None]:
        """Hold the lock of a ledger, or of a folder that is free to become one."""
        try:
            path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            if Ledger.is_free(path):
                with suppress(PermissionError):  # someone else's folder, such as a mounted one
                    path.chmod(PRIVATE_FOLDER)
                (path / LOG).touch(PRIVATE_FILE)
            elif not ((path / MANIFEST).exists() or run_files(path)):
                raise InputError(
                    f"{path} holds other files and is not a ledger. Choose a new --out."
                )
            # The wait covers a killed writer whose processes are still on their way out.
            lock = FileLock(path / LOCK, timeout=3, mode=PRIVATE_FILE).acquire()
        except Timeout:
            raise InputError(f"another fedcmi is writing to {path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None
        with lock:
            yield

    def remove_damaged(self) -> list[Path]:
        """Delete unreadable files, so that their work is done again, and return them."""
        for partial in [*self.path.glob(PARTIAL), *self.path.glob(f"*/point-*/{PARTIAL}")]:
            partial.unlink()
        damaged = []
        for file in [*self.path.glob("*/point-*/run-*.npz"), *_checkpoints(self.path)]:
            content = _read(file)
            try:
                with zipfile.ZipFile(content) as archive:
                    intact = archive.testzip() is None
            except DAMAGE:
                intact = False
            if not intact:
                file.unlink()
                damaged.append(file)
        return damaged

    def update(self, entries: Mapping[int, PointEntry]) -> None:
        """Replace some points' entries in the manifest."""
        points = [entries.get(index, entry) for index, entry in enumerate(self.manifest.points)]
        self.manifest = replace(self.manifest, points=points)
        _write_manifest(self.path, self.manifest)

    def save_run(self, point: int, run: Run) -> None:
        run = replace(run, digest=self.manifest.points[point].digest)
        with _atomic(self.run_file(point, run.index)) as file:
            np.savez_compressed(file, allow_pickle=False, **run.to_arrays())

    def save_model(self, point: int, run: int, arrays: Mapping[str, NDArray[Any]]) -> None:
        with _atomic(self.model_file(point, run)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def save_site_sums(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        with _atomic(self.path / SITES) as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)

    def save_checkpoint(self, checkpoint: Checkpoint, name: str = CHECKPOINT) -> None:
        head = {"members": np.array(checkpoint.runs), "round": np.array(checkpoint.round)}
        with _atomic(self.path / name) as file:
            np.savez(file, allow_pickle=False, **head, **checkpoint.arrays)

    def replace_checkpoint(self, parts: Iterable[Checkpoint]) -> None:
        """Put parts of the checkpoint in its place. `checkpoint` then gives one after another."""
        for part in parts:
            self.save_checkpoint(part, _PARTS.replace("*", "{}-{:05d}".format(*part.runs[0])))
        self.clear_checkpoint()

    def checkpoint(self) -> Checkpoint | None:
        if not (files := _checkpoints(self.path)):
            return None
        files[0].replace(self.path / CHECKPOINT)
        with np.load(self.path / CHECKPOINT, allow_pickle=False) as file:
            arrays = dict(file)
        runs = [(point, run) for point, run in arrays.pop("members").tolist()]
        return Checkpoint(runs, int(arrays.pop("round")), arrays)

    def clear_checkpoint(self, *, parts: bool = False) -> None:
        for file in _checkpoints(self.path) if parts else [self.path / CHECKPOINT]:
            file.unlink(missing_ok=True)


def _checkpoints(path: Path) -> list[Path]:
    return [*path.glob(CHECKPOINT), *sorted(path.glob(_PARTS))]


def _write_manifest(path: Path, manifest: Manifest) -> None:
    with _atomic(path / MANIFEST) as file:
        file.write(manifest.to_json().encode())


def _read(file: Path) -> io.BytesIO:
    """Kept apart from parsing: a file that cannot be read just now is not a damaged one."""
    try:
        return io.BytesIO(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def _atomic(path: Path) -> Iterator[BinaryIO]:
    """Open one of a ledger's files, making `runs/point-0` or its like where it is missing."""
    for folder in path.parent.parent, path.parent:
        make_private_folder(folder, RunError)
    with together(RunError) as create, create(path) as file:
        yield file
