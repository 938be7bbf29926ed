"""How well a threshold on the loss tells whether a record or client was trained on.

Each record or client (a cell) gets its own threshold, from the runs that left it out. The attack is
scored on the runs that trained on it, which had no part in that choice. A threshold from few runs
is not the best one, so the rates are lower limits, which rise with more runs.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import rankdata

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate

Mask = NDArray[np.bool_]

FALSE_POSITIVE_RATES = (0.1, 0.05, 0.01)
JACKKNIFE_GROUPS = 16


@dataclass(frozen=True)
class Rate:
    """The true-positive rate at one false-positive rate, or None with fewer than `runs_needed`."""

    false_positive: float
    true_positive: Estimate | None
    runs_needed: int


@dataclass(frozen=True)
class Attack:
    """Averages over cells, with intervals over runs for this draw. Chance is an AUC of 0.5."""

    auc: Estimate
    rates: tuple[Rate, ...]

    def to_frame(self) -> pd.DataFrame:
        """One row for the AUC, and one for each false-positive rate. Withheld rates are NaN."""
        rows: dict[str, dict[str, Any]] = {"AUC": vars(self.auc)}
        for rate in self.rates:
            rows[f"TPR at {rate.false_positive:.0%} FPR"] = {
                **vars(rate.true_positive or Estimate()),
                "runs_needed": rate.runs_needed,
            }
        return pd.DataFrame.from_dict(rows, orient="index").astype(float).rename_axis("measure")


def attack(loss: Floats, inside: Mask, outside: Mask, *, outside_share: float) -> Attack:
    """Score the attack on loss[run, cell]. A cell is outside in `outside_share` of all runs."""
    runs = len(loss)
    ranking = _Ranking(loss)
    groups = min(runs, JACKKNIFE_GROUPS)
    kept = [(np.arange(runs) % groups != group)[:, None] for group in range(groups)]
    replicates = np.array([ranking.score(inside & keep, outside & keep) for keep in kept])
    auc, *true_positives = map(_rate, ranking.score(inside, outside), replicates.T)

    rates = []
    for false_positive, estimate in zip(FALSE_POSITIVE_RATES, true_positives, strict=True):
        # Even the least of m outside losses is undercut by one new outside loss in m + 1.
        needed = math.ceil(1 / (false_positive * outside_share))
        rates.append(Rate(false_positive, estimate if runs >= needed else None, needed))
    return Attack(auc, tuple(rates))


class _Ranking:
    """Each cell's runs in order of loss, sorted once for all the subsets of runs."""

    def __init__(self, loss: Floats) -> None:
        self.order = np.argsort(loss, axis=0)
        self.first_tie = rankdata(loss, "min", axis=0).astype(int) - 1
        self.past_ties = rankdata(loss, "max", axis=0).astype(int)

    def score(self, inside: Mask, outside: Mask) -> Floats:
        """The AUC, then the true-positive rate at each of `FALSE_POSITIVE_RATES`."""
        running = np.take_along_axis(outside, self.order, axis=0).cumsum(axis=0)
        running = np.pad(running, ((1, 0), (0, 0)))
        run, cell = np.nonzero(inside & outside.any(axis=0))
        if not len(run):
            return np.full(1 + len(FALSE_POSITIVE_RATES), np.nan)
        below = running[self.first_tie[run, cell], cell]
        tied = running[self.past_ties[run, cell], cell] - below
        count = running[-1, cell]
        # An outside loss would take each of the count + 1 places among the others equally often.
        # Accusing the lowest places, the last of them only in part, makes the rate exact.
        scores = [1 - (below + tied / 2) / count]
        for rate in FALSE_POSITIVE_RATES:
            places = rate * (count + 1)
            # With under one place, even a loss below all the others could be accused only in part.
            scores.append(np.clip((places - below) / (tied + 1), 0, 1)[places >= 1 - 1e-9])
        return np.array([score.mean() if len(score) else np.nan for score in scores])


def _rate(value: float, replicates: Floats) -> Estimate:
    return Estimate.from_jackknife(value, replicates).cut((0, 1))
