"""Users' text, made safe for a terminal."""

import re

# Control characters but the line feed; what reorders or breaks a line; bytes that were not UTF-8.
UNSAFE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, *, lines: bool = True) -> str:
    r"""The text, with all that a terminal would obey spelled out. Twice is the same as once.

    Line feeds stay, unless `lines` is false, as for a table's cell.

    >>> print(printable("\x1b[2Jsite\n1", lines=False))
    \x1b[2Jsite\n1
    """
    safe = UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))
    return safe if lines else safe.replace("\n", r"\n")
