"""All randomness, as a function of the study's seed, a purpose and a position."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What a random stream is for. Stored ledgers resume with these numbers: only ever append."""

    CLIENTS = 0
    RECORDS = 1
    V = 2
    U = 3
    WEIGHTS = 4
    TASK = 5
    FRACTION = 6
    STRATEGY = 7
    NOISE = 8
    SCALING = 9
    PARTITION = 10
    SOURCE = 11
    ADAPTATION = 12
    ROUNDING = 13
    PILOT = 14


def generator(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    """Return the stream for `purpose` at a position such as (run, round, seat)."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *position)))


def integer(seed: int, purpose: Purpose, *position: int) -> int:
    """Return a 32-bit seed for a library that has its own generator."""
    return int(generator(seed, purpose, *position).integers(2**32))
