"""The only kind of warning that fedcmi gives: a true remark about a number that is right."""

from typing import NamedTuple


class Remark(NamedTuple):
    """Programs and tests read the code, and people read the text.

    Whatever would make a number wrong is an `InputError`, or makes that number null.

    Example:
        Remark("random-scoring", "The model draws random numbers while it is scored.")
    """

    code: str
    text: str

    def __str__(self) -> str:
        return self.text
