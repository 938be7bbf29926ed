"""When a study has enough draws.

An interim analysis after every draw, or of only a few, would favour the studies whose spread is
small by chance. So there are few, and one that is within the margin is checked on further draws.
"""

import math
from collections.abc import Callable

FIRST_INTERIM = 16
FURTHER = 8


def first_count(least: int, most: int) -> int:
    """Return the draws to begin with: those of the first interim analysis, and its check's."""
    return min(max(least, FIRST_INTERIM) + FURTHER, most)


def next_count(draws: int, least: int, most: int, is_within: Callable[[int], bool]) -> int:
    """How many draws to have next, which is `draws` again to stop.

    `is_within(count)` tells whether the first `count` draws meet the margin.

    >>> [next_count(draws, 16, 100, lambda count: count >= 40) for draws in (24, 32, 48, 56)]
    [32, 48, 56, 56]
    """
    start, earlier = max(least, FIRST_INTERIM), draws - FURTHER

    def is_interim(count: int) -> bool:
        return count == start or (count > start and _interim_after(count - 1) == count)

    if draws >= most:
        return draws
    if not is_within(draws):
        return min(_interim_after(draws), most)
    if is_interim(draws):
        return draws if is_interim(earlier) and is_within(earlier) else min(draws + FURTHER, most)
    return draws if earlier >= start and is_within(earlier) else min(_interim_after(draws), most)


def _interim_after(draws: int) -> int:
    """Return the draws of the next interim analysis.

    >>> [_interim_after(draws) for draws in (16, 24, 32, 48, 64, 100)]
    [24, 32, 48, 64, 96, 128]
    """
    power = 1 << draws.bit_length()
    return power * 3 // 4 if draws < power * 3 // 4 else power


def roughly(runs: float) -> int:
    """Round a count up to two digits.

    >>> roughly(1234.5), roughly(31)
    (1300, 31)
    """
    step: int = 10 ** max(int(math.log10(runs)) - 1, 0)
    return math.ceil(runs / step) * step
