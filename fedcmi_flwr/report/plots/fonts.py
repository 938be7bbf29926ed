"""Fonts for names in scripts that matplotlib's own font lacks."""

import functools
from dataclasses import dataclass
from pathlib import Path

from matplotlib import font_manager

DEFAULT_FONT = "DejaVu Sans"  # it comes with matplotlib, so figures look alike everywhere


@dataclass(frozen=True)
class Fonts:
    families: list[str]  # to try in this order
    missing: str  # the characters that none of them has
    truetype: bool  # whether all can be embedded in a PDF as TrueType


def fonts_for(text: str) -> Fonts:
    """Return the default font, then as few installed ones as cover the rest of the text."""
    missing = {letter for letter in text if letter != "\n"}
    missing -= _covered(
        font_manager.findfont(font_manager.FontProperties(family=[DEFAULT_FONT])), missing
    )
    families, truetype = [DEFAULT_FONT], True
    while missing:
        covers = {family: _covered(file, missing) for family, file in _installed().items()}
        merits = [
            (len(letters), _is_truetype(family), "Sans" in family, "Mono" not in family, family)
            for family, letters in covers.items()
            if letters
        ]
        if not merits:
            break
        best = max(merits)[-1]
        families.append(best)
        missing -= covers[best]
        truetype &= _is_truetype(best)
    return Fonts(families, "".join(sorted(missing)), truetype)


def _covered(file: str, letters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(file)
    except (OSError, RuntimeError):  # removed since matplotlib listed it, or only bitmaps
        return set()
    return {letter for letter in letters if font.get_char_index(ord(letter))}


def _is_truetype(family: str) -> bool:
    """Whether its outlines are TrueType's, by the tag of the file or of a collection's first."""
    with Path(_installed()[family]).open("rb") as file:
        head = file.read(16)
        if head.startswith(b"ttcf"):
            file.seek(int.from_bytes(head[12:]))
            head = file.read(4)
    return not head.startswith(b"OTTO")


@functools.cache
def _installed() -> dict[str, str]:
    """Return each family's upright file. matplotlib's list misses what was installed later."""
    manager = font_manager.fontManager
    for file in sorted(set(font_manager.findSystemFonts()) - {f.fname for f in manager.ttflist}):
        try:
            manager.addfont(file)
        except (OSError, RuntimeError, ValueError):
            continue
    # Last Resort has every character, as a box. cm and STIX fonts are for formulae.
    usable = (font for font in manager.ttflist if font.style == "normal")
    files: dict[str, str] = {}
    for font in sorted(usable, key=lambda font: (font.name, font.weight != 400, font.fname)):
        if not font.name.startswith(("Last Resort", "LastResort", ".", "cm", "STIXNonUni")):
            files.setdefault(font.name, font.fname)
    return files
