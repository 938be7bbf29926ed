"""Refusing an output that would take the place of a ledger's own file, or of an input."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import flatten
from fedcmi_flwr.ledger.store import CHECKPOINT, LOCK, LOG, MANIFEST

_is_file = os.path.isfile  # which, unlike pathlib's, takes any text and never raises
_NAMES = MANIFEST, CHECKPOINT, LOCK, LOG, "report.html", "tables.tex", "figures"
_OWN = re.compile(
    "|".join([*map(re.escape, _NAMES), r"[^/]+\.csv", "(runs|models)(/point-.*)?"]), re.IGNORECASE
)


def check_output(
    file: Path, studies: Iterable[Mapping[str, Any]] = (), source: Path | None = None
) -> None:
    """Refuse a path that is part of any ledger, or a file that one of the `studies` reads.

    The `source` ledger's files are also known where its own links lead.
    """
    if source and _is_file(file):
        own = (source / MANIFEST, source / CHECKPOINT, *source.glob("*/point-*/run-*.npz"))
        if any(_is_file(path) and path.samefile(file) for path in own):
            raise InputError(f"{file} is part of the ledger {source}. Name another path.")
    for path in _spellings(file):
        for folder in path.parents:
            if _OWN.fullmatch(path.relative_to(folder).as_posix()) and _is_ledger(folder):
                raise InputError(f"{file} is part of the ledger {folder}. Name another path.")
        if path.suffix.lower() in (".toml", ".py") and _is_file(path):
            raise InputError(f"{file} is a study or code, and would be lost. Name another file.")
    check_not_input(file, studies)


def check_not_input(file: Path, studies: Iterable[Mapping[str, Any]]) -> None:
    if not _is_file(file):
        return
    texts = {pair for study in studies for pair in flatten(study) if isinstance(pair[1], str)}
    for key, text in sorted(texts):
        is_in_folder = key == "data.source" and Path(text).is_absolute() and _holds(text, file)
        if is_in_folder or (_is_file(text) and file.samefile(text)):
            raise InputError(f"{file} is the study's {key}, and would be lost. Name another file.")


def _holds(folder: str, file: Path) -> bool:
    """Whether a folder of clients' files has this one."""
    return Path(os.path.realpath(folder)) in (path.parent for path in _spellings(file))


def _spellings(file: Path) -> Iterator[Path]:
    """The path with ever more of its links followed: a ledger may keep its runs behind one."""
    path = file.absolute()
    for _ in range(40):  # as many links as Linux follows
        for folder in reversed(path.parents):
            yield Path(os.path.normpath(Path(os.path.realpath(folder), path.relative_to(folder))))
        if not os.path.islink(path):  # noqa: PTH114
            return
        path = path.parent / path.readlink()


def _is_ledger(folder: Path) -> bool:
    """Also one whose manifest is damaged, but not another program's folder with a manifest."""
    try:
        if (folder / "runs" / "point-0").is_dir():
            return True
        return (folder / MANIFEST).is_file() and b'"panels"' in (folder / MANIFEST).read_bytes()
    except OSError:
        return False
