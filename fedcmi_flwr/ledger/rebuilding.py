"""Whether a study may take over the runs of a ledger whose manifest is lost."""

from pathlib import Path

import numpy as np

from fedcmi_flwr.helpers.disk import DAMAGE
from fedcmi_flwr.ledger.manifest import FORMAT, Manifest


def run_files(path: Path) -> list[Path]:
    return sorted(path.glob("runs/point-[0-9]*/run-[0-9][0-9][0-9][0-9][0-9].npz"))


def why_not_rebuilt(path: Path, manifest: Manifest) -> str:
    """Why the runs there cannot be shown to be this study's, and what to do. Empty if they are."""
    digests = {f"point-{index}": point.digest for index, point in enumerate(manifest.points)}
    stored = {file: digest for file in run_files(path) if (digest := _digest(file)) is not None}
    if not stored:
        return "It has no intact run. Choose a new --out, or if it was a ledger, delete it."
    if not all(stored.values()):
        return (
            "Its runs have an older format, which is never resumed. Restore that file from a "
            "copy, or train the study again with a new --out."
        )
    for file, digest in stored.items():
        if digest != digests.get(file.parent.name):
            return (
                f"{file.relative_to(path)} is of another study. To rebuild it, repeat the command "
                "that trained that one. For this study, choose a new --out."
            )
    return ""


def _digest(file: Path) -> str | None:
    """Return a run's digest: empty for an older format, and None if the file is damaged."""
    try:
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            return str(arrays["digest"]) if arrays.get("format") == FORMAT else ""
    except (*DAMAGE, OSError):
        return None
