"""The two parts of a tuned study's data: that of its pilot runs, and that which it measures."""

import math

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, generator


def in_part(study: Study, count: int) -> NDArray[np.bool_]:
    """Return which of all `count` clients, or records, a study may use.

    That follows from the seed and the share alone, so no other key can make the parts overlap.
    """
    keys = study.population
    if keys.part == "all":
        return np.ones(count, bool)
    place = generator(study.seed, Purpose.PILOT).permutation(count)
    is_pilot = place < math.ceil(round(keys.pilot * count, 6))
    return is_pilot if keys.part == "pilot" else ~is_pilot


def describe_part(study: Study) -> str:
    """Return what a message about too little data must add, if the study has only a part."""
    keys = study.population
    if keys.part == "all":
        return ""
    which = "set aside" if keys.part == "pilot" else "left to measure"
    return (
        f" That counts only what is {which}: [tune] sets aside population.pilot = {keys.pilot:g} "
        f"of the {'clients' if keys.is_pool else 'records'} for its pilot runs, and each part must "
        "hold the design. If no share does, the data cannot spare any, so fix the values instead."
    )
