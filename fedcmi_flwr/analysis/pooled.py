"""The default estimator: one empirical law for each level, over all runs, clients and records."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fedcmi_flwr.analysis import symbols
from fedcmi_flwr.analysis.bounds import BOUNDS, gap_bounds, moment_bounds
from fedcmi_flwr.analysis.information import Floats, terms
from fedcmi_flwr.analysis.intervals import Estimate, jackknife, sum_by_draw

LEVELS = ("participation", "out_of_sample")
Range = tuple[float, float]


@dataclass(frozen=True)
class Cmi:
    """What an estimator finds. Bounds are on the total gap, in the loss's own units."""

    terms: dict[str, dict[str, Estimate]]  # by level, then by term
    gap_bound: dict[str, Estimate]  # each of BOUNDS, undefined where it does not apply
    # For each bound of a biased estimator, two gauges of its bias: how far it lies "over_pooled",
    # and what it comes to "by_chance", from bits that had no part in the training.
    bias: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def from_estimates(cls, found: dict[tuple[str, str], Estimate]) -> "Cmi":
        """Sort estimates whose keys are (level, term) or ("bound", name)."""
        return cls(
            {level: {t: e for (at, t), e in found.items() if at == level} for level in LEVELS},
            {name: found.get(("bound", name), Estimate()) for name in BOUNDS},
        )


def pooled(selected: Floats, draw: ArrayLike, loss_range: Range | None) -> Cmi:
    """Plug each level's empirical law into its terms. `selected` comes from `gaps.select`.

    The losses must lie within `loss_range`. With None, only `chi2` and `moment` are given.
    """
    low, high = loss_range or (0.0, 1.0)
    train, val, unseen = unit = (selected - low) / (high - low)
    alphabet = symbols.alphabet(unit)
    labels, group = np.unique(draw, return_inverse=True)
    size = len(alphabet)

    def law_by_draw(x: Floats, y: Floats) -> Floats:
        shares = symbols.pairs(x, y, alphabet)
        counts = symbols.count(shares, group[:, None, None], len(labels), size**2)
        return counts.reshape(-1, size, size)

    def statistics(part: Floats, out: Floats, trained: Floats) -> dict[tuple[str, str], Floats]:
        records = out.sum(axis=(1, 2))
        levels = [terms(counts / records[:, None, None], alphabet) for counts in (part, out)]
        bounds = gap_bounds(trained / records, *levels) if loss_range else moment_bounds(*levels)
        found = {("bound", name): bound * (high - low) for name, bound in bounds.items()}
        for name, level in zip(LEVELS, levels, strict=True):
            found |= {(name, term): value for term, value in vars(level).items()}
            found[name, "diff_sq"] = level.diff_sq * (high - low) ** 2
        return found

    trained = sum_by_draw(train.sum(axis=(1, 2)), draw)
    return Cmi.from_estimates(
        jackknife(statistics, law_by_draw(val, unseen), law_by_draw(train, val), trained)
    )
