"""An app's folder: what its pyproject.toml says, which files it has, and a copy for each run."""

import os
import shutil
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.digests import file_digest, text_digest

DEFAULT_PARTITIONS = 10
# A folder with one of these in it is an environment or a ledger, and so no part of the app.
_FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta")
_FOREIGN_NAMES = (".git", "__pycache__", "ledgers")


@dataclass(frozen=True)
class App:
    """A Flower app with one run config."""

    folder: Path
    server: str  # as `package.module:app`
    client: str
    config: dict[str, Any]  # with dotted keys, as Flower gives it to the app
    partitions: int
    data: str | None  # the function that gives (train, test), if the study names it
    ledger: Path | None  # which may lie in the folder

    def files(self) -> Iterator[Path]:
        """Yield the paths of its files and folders, relative to its own, and parents first."""
        for root, folders, files in os.walk(self.folder):
            folders[:] = sorted(name for name in folders if self._is_part(Path(root, name)))
            for name in (*folders, *sorted(files)):
                yield Path(root, name).relative_to(self.folder)

    def _is_part(self, folder: Path) -> bool:
        if folder.name in _FOREIGN_NAMES or folder == self.ledger:
            return False
        return not any(os.path.lexists(folder / mark) for mark in _FOREIGN_MARKS)

    def copy_to(self, target: Path) -> None:
        """Copy its files. A linked folder stays a link, which is how large data avoids the copy."""
        target.mkdir()
        for path in self.files():
            source = self.folder / path
            if source.is_file():
                shutil.copy(source, target / path)
            elif source.is_symlink():
                (target / path).symlink_to(source.resolve())
            elif source.is_dir():
                (target / path).mkdir()

    def source_digest(self) -> str:
        """Hash its Python files and its pyproject.toml."""
        sources = (path for path in self.files() if path.suffix == ".py")
        return self.digest([Path("pyproject.toml"), *sources])

    def digest(self, paths: Iterable[Path]) -> str:
        """Hash the names and contents of those of these files that it has."""
        files = sorted(path for path in paths if (self.folder / path).is_file())
        return text_digest(str([(str(path), file_digest(self.folder / path)) for path in files]))


def read_app(
    folder: Path,
    config: Mapping[str, Any],
    partitions: int | None,
    data: str | None,
    ledger: Path | None,
) -> App:
    """Read an app's pyproject.toml, and apply the keys of a study's `[app]` table to it."""
    file = folder / "pyproject.toml"
    try:
        flower = tomllib.loads(file.read_text(encoding="utf-8-sig"))["tool"]["flwr"]
        components = flower["app"]["components"]
        server, client = components["serverapp"], components["clientapp"]
    except KeyError as error:
        raise InputError(f"app.path: {file} is no Flower app's, as it lacks {error}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"app.path: cannot read {file}: {error}") from None

    defaults, changes = _dotted(flower["app"].get("config", {})), _dotted(config)
    for key, value in changes.items():
        if key not in defaults:
            raise InputError(
                f"app.config.{key} is not in the run config of {folder}, which has "
                f"{', '.join(defaults) or 'no keys'}"
            )
        if not isinstance(value, bool | int | float | str):
            raise InputError(f"app.config.{key}: Flower takes a number, a text, true or false")

    federations = flower.get("federations", {})
    default = _dotted(federations.get(federations.get("default"), {}))
    partitions = partitions or default.get("options.num-supernodes", DEFAULT_PARTITIONS)
    return App(folder, server, client, defaults | changes, partitions, data, ledger)


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
