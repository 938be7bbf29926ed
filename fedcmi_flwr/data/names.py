"""Names of classes, categories and clients, which people spell in more than one way."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "?")
# What `str` makes of the other missing values of Python, numpy and pandas.
PRINTED_MISSING = ("None", "<NA>", "NaT")
MANY_AUTHORS = 100  # among more, two names often differ only in case
ALPHABET = 20  # among this many single letters, "a" is not "A"


def seem_missing(names: Sequence[str]) -> list[str]:
    """Return the names that read like a missing value."""
    return [name for name in names if name.strip().casefold() in MISSING or name in PRINTED_MISSING]


def plain_spelling(name: str, *, keep_case: bool = False) -> str:
    """Return what is left of a name without letter case, a final full stop, or the .0 of 1.0."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if not keep_case:
        name = unicodedata.normalize("NFKC", name).casefold().rstrip(".") or name
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def usual_spellings(counts: Mapping[str, int], *, keep_case: bool = False) -> dict[str, str]:
    """Map each name to the most frequent of its spellings. The values come in sorted order.

    >>> usual_spellings({"Yes": 1, "no": 5, "yes": 3})
    {'no': 'no', 'Yes': 'yes', 'yes': 'yes'}
    """
    keep_case = keep_case or sum(len(name) == 1 and name.isalpha() for name in counts) >= ALPHABET
    plain = {name: plain_spelling(name, keep_case=keep_case) for name in sorted(counts)}
    usual: dict[str, str] = {}
    for name, _ in Counter({name: counts[name] for name in plain}).most_common():
        usual.setdefault(plain[name], unicodedata.normalize("NFC", name))
    # Where spellings are mixed, the order must not depend on which of them won.
    names = sorted(plain, key=plain.__getitem__) if len(usual) < len(plain) else list(plain)
    return {name: usual[plain[name]] for name in names}


def client_names(names: NDArray[np.str_], *, authors: bool = False) -> NDArray[np.str_]:
    """Give each record's client its usual spelling.

    Args:
        authors: The clients may be writers or speakers, who choose their own names.
    """
    distinct, codes, counts = np.unique(names, return_inverse=True, return_counts=True)
    usual = usual_spellings(
        dict(zip(distinct.tolist(), counts.tolist(), strict=True)),
        keep_case=authors and len(distinct) > MANY_AUTHORS,
    )
    return np.array([usual[name] for name in distinct.tolist()])[codes]
