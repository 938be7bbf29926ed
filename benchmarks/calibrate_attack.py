"""The audit's attack against the best threshold, on losses for which that is known."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from fedcmi_flwr.analysis.attack import attack

RUNS, RECORDS = 128, 400


def score_attack(shift: float, trials: int, seed: int = 0) -> pd.DataFrame:
    """Each record's loss is normal, and lower by `shift` deviations in the runs that train on it.

    `coverage` is of the best threshold's figure, and `own` of this attack's mean over the trials.
    """
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(trials):
        present, chosen = rng.random((2, RUNS, RECORDS)) < 0.5
        inside, outside = present & chosen, present & ~chosen
        found = attack(
            rng.normal(size=inside.shape) - shift * inside, inside, outside, outside_share=1 / 4
        )
        frames.append(found.to_frame())
    best = [
        norm.cdf(shift / 2**0.5),
        *(norm.cdf(shift + norm.ppf(r.false_positive)) for r in found.rates),
    ]
    value, low, high = (
        np.array([frame[key] for frame in frames]) for key in ("value", "low", "high")
    )

    def covers(target: np.ndarray) -> np.ndarray:
        return ((low <= target) & (target <= high)).mean(axis=0)

    mean = value.mean(axis=0)
    columns = {"best": best, "mean": mean, "coverage": covers(np.array(best)), "own": covers(mean)}
    return pd.DataFrame(columns, frames[0].index).dropna()
