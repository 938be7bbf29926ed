"""Warnings about names of clients and classes that may not mean what they count as."""

import re
import unicodedata
from collections.abc import Sequence

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
# What `str` makes of the other missing values of Python, numpy and pandas.
PRINTED_MISSING = ("None", "<NA>", "NaT")
MANY_AUTHORS = 100  # among more, two names often differ only in case


def seem_missing(names: Sequence[str]) -> list[str]:
    return [name for name in names if name.strip().casefold() in MISSING or name in PRINTED_MISSING]


def spelled_alike(names: Sequence[str], *, by_case: bool = True) -> tuple[str, str] | None:
    """Two names that differ only as 1 and 1.0 do, or in case, width or a final full stop."""
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".") if by_case else name
        first = seen.setdefault(re.sub(r"^(-?\d+)\.0+$", r"\1", plain), name)
        if first != name:
            return first, name
    return None


def twin_classes(names: Sequence[str]) -> list[str]:
    twins = spelled_alike(names)
    return [f"The labels {twins[0]!r} and {twins[1]!r} count as two classes."] if twins else []


def twin_clients(names: Sequence[str], *, authors: bool) -> list[str]:
    """`authors` says that the clients may be writers or speakers, who choose their own names."""
    twins = spelled_alike(names, by_case=not authors or len(names) <= MANY_AUTHORS)
    return [f"The names {twins[0]!r} and {twins[1]!r} count as two clients."] if twins else []
