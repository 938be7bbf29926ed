"""Reading and writing the ledger's folder."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.helpers.digests import file_digest
from fedcmi_flwr.helpers.npz import DAMAGE
from fedcmi_flwr.ledger.manifest import Manifest
from fedcmi_flwr.ledger.runs import Run

MANIFEST, CHECKPOINT, LOCK, LOG = "manifest.json", "checkpoint.npz", ".lock", "flower.log"


@dataclass(frozen=True)
class Checkpoint:
    """A stack between two rounds."""

    members: list[tuple[int, int]]  # (point, run)
    round: int
    arrays: dict[str, NDArray[Any]]


class Ledger:
    """A ledger opened for reading, which is safe while another process writes to it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        file = self.path / MANIFEST
        if not file.is_file():
            raise InputError(f"{self.path} is not a ledger: it has no {MANIFEST}")
        try:
            self.manifest = Manifest.from_json(file.read_text(encoding="utf-8"))
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from None

    @staticmethod
    def find(path: str | os.PathLike[str]) -> "Ledger | None":
        return Ledger(path) if Path(path, MANIFEST).is_file() else None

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

    def run(self, point: int, run: int, *, loss: str | None = None) -> Run:
        """One run, with all its losses or only the one named."""
        file = self.run_file(point, run)
        content = _read(file)
        try:
            with np.load(content, allow_pickle=False) as arrays:
                found = Run.from_arrays(arrays, loss)
        except DAMAGE:
            raise InputError(
                f"{file} is damaged. Repeat the `fedcmi run` command to redo that run."
            ) from None
        if found.index != run or found.digest not in ("", self.manifest.points[point].digest):
            raise InputError(
                f"{file} belongs to another study or run. Move it away, and repeat the "
                "`fedcmi run` command."
            )
        return found

    def runs(self, point: int, *, loss: str | None = None) -> list[Run]:
        """A point's finished runs in order, diverged ones included."""
        return [self.run(point, run, loss=loss) for run in self.finished(point)]


class LedgerWriter(Ledger):
    """A ledger whose lock this process holds. Get one from `LedgerWriter.open`."""

    @classmethod
    @contextmanager
    def open(
        cls, path: Path, manifest: Manifest, merge: Callable[[Ledger], Manifest]
    ) -> Iterator["LedgerWriter"]:
        """Create the ledger, or reopen it with the manifest that `merge` makes of it."""
        with cls.locked(path):
            if existing := Ledger.find(path):
                manifest = merge(existing)
            with _atomic(path / MANIFEST) as file:
                file.write(manifest.to_json().encode())
            yield cls(path)

    @staticmethod
    @contextmanager
    def locked(path: Path) -> Iterator[None]:
        """Hold the lock of a ledger, or of a folder that is free to become one."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = {file.name for file in path.iterdir() if not file.name.startswith(".")}
            if MANIFEST not in names and names - {LOG}:
                raise InputError(
                    f"{path} holds other files and is not a ledger. Choose a new --out."
                )
            # The wait covers a killed writer whose processes are still on their way out.
            lock = FileLock(path / LOCK, timeout=3).acquire()
        except Timeout:
            raise InputError(f"another fedcmi is writing to {path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}") from None
        with lock:
            yield

    def remove_damaged(self) -> list[Path]:
        """Delete unreadable files, so that their work is done again, and return them."""
        damaged = []
        for file in [*self.path.glob("*/point-*/run-*.npz"), *self.path.glob(CHECKPOINT)]:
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

    def save_run(self, point: int, run: Run) -> None:
        run = replace(run, digest=self.manifest.points[point].digest)
        with _atomic(self.run_file(point, run.index)) as file:
            np.savez_compressed(file, allow_pickle=False, **run.to_arrays())

    def save_model(self, point: int, run: int, arrays: Mapping[str, NDArray[Any]]) -> None:
        with _atomic(self.model_file(point, run)) as file:
            np.savez(file, allow_pickle=False, **arrays)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        head = {"members": np.array(checkpoint.members), "round": np.array(checkpoint.round)}
        with _atomic(self.path / CHECKPOINT) as file:
            np.savez(file, allow_pickle=False, **head, **checkpoint.arrays)

    def checkpoint(self) -> Checkpoint | None:
        if not (self.path / CHECKPOINT).exists():
            return None
        with np.load(self.path / CHECKPOINT, allow_pickle=False) as file:
            arrays = dict(file)
        members = [(point, run) for point, run in arrays.pop("members").tolist()]
        return Checkpoint(members, int(arrays.pop("round")), arrays)

    def clear_checkpoint(self) -> None:
        (self.path / CHECKPOINT).unlink(missing_ok=True)


def _read(file: Path) -> io.BytesIO:
    """Kept apart from parsing: a file that cannot be read just now is not a damaged one."""
    try:
        return io.BytesIO(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def _atomic(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename, so that a reader or a crash never meets half a file."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
