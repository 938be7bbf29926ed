"""Telling installed libraries, which count by name and version, from users' code."""

import functools
import re
import sys
import sysconfig
from pathlib import Path

from fedcmi_flwr.helpers.digests import text_digest

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def library_of_module(name: str | None) -> str | None:
    """Return the library that an imported module belongs to, or None for users' code."""
    top = (name or "__main__").partition(".")[0]
    if top == "__main__" or top not in sys.modules:
        return None
    if top == "fedcmi_flwr":
        return top
    module = sys.modules[top]
    location = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    if location:
        return library_of_file(location)
    return "python" if top in sys.stdlib_module_names else None


@functools.cache
def library_of_file(file: str) -> str | None:
    """Return the name and version of the library that installed a file, or None.

    A project that was installed as editable stays users' code: it changes under one version.
    """
    path = Path(file)
    for entry in (path, *path.parents):
        if library := _installed_in(entry.parent).get(entry.name):
            return library
        if entry.parent.name in ("site-packages", "dist-packages"):  # by an installer with no list
            return entry.name
        if entry.parent == _STANDARD_LIBRARY:
            return "python"
    return None


@functools.cache
def _installed_in(folder: Path) -> dict[str, str]:
    """Map each file and folder that pip has put in a folder to the libraries that it is of."""
    libraries: dict[str, str] = {}
    for record in sorted(folder.glob("*.dist-info/RECORD")):
        files = record.read_text(encoding="utf-8")
        library = record.parent.stem
        if record.with_name("direct_url.json").exists():
            # It came from a folder or a repository, so one version can stand for any code.
            hashes = re.findall(r"\.py,(\S+)", files)
            library += f" {text_digest(' '.join(sorted(hashes)))}"
        for entry in set(re.findall(r"^[^/,\n]+", files, re.MULTILINE)):
            libraries[entry] = f"{libraries.get(entry, '')} {library}".strip()
    return libraries
