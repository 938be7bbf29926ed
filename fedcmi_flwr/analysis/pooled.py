"""The default estimator: one empirical law for each level, over all runs, clients and records."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis import symbols
from fedcmi_flwr.analysis.bounds import BOUNDS, gap_bounds, moment_bounds
from fedcmi_flwr.analysis.gaps import HIDDEN_SKEW
from fedcmi_flwr.analysis.information import Floats, Terms, differences, terms_of_laws
from fedcmi_flwr.analysis.intervals import Ends, Estimate, leave_each_out, sum_by_draw

LEVELS = ("participation", "out_of_sample")
# With a continuous loss they get no interval: a few huge losses that no run met may decide them.
OF_SECOND_MOMENT = ("chi2", "moment", "diff_sq")
Range = tuple[float, float]
Statistics = dict[tuple[str, str], Floats]


@dataclass(frozen=True)
class Cmi:
    """What an estimator finds. Bounds are on the total gap, in the loss's own units."""

    terms: dict[str, dict[str, Estimate]]  # by level, then by term
    gap_bound: dict[str, Estimate]  # each of BOUNDS, undefined where it does not apply
    # For each bound of a biased estimator, two gauges of its bias: how far it lies "over_pooled",
    # and what it comes to "by_chance", from bits that had no part in the training.
    bias: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def from_estimates(cls, estimates: dict[tuple[str, str], Estimate]) -> "Cmi":
        """Sort estimates whose keys are (level, term) or ("bound", name)."""
        terms: dict[str, dict[str, Estimate]] = {level: {} for level in LEVELS}
        for (level, name), estimate in estimates.items():
            if level in LEVELS:
                terms[level][name] = estimate
        return cls(terms, {name: estimates.get(("bound", name), Estimate()) for name in BOUNDS})


def pooled(selected: Floats, draw: ArrayLike, loss_range: Range | None) -> Cmi:
    """Plug each level's empirical law into its terms. `selected` comes from `gaps.select`.

    The losses must lie within `loss_range`. With None, only `chi2` and `moment` are given.

    >>> memoriser = np.array([0.0, 1.0, 1.0]).reshape(3, 1, 1, 1)
    >>> round(pooled(memoriser, [0], (0, 1)).terms["out_of_sample"]["mi_single"].value, 4)
    0.6931
    """
    low, high = loss_range or (0.0, 1.0)
    train, val, unseen = (selected - low) / (high - low)
    _, group = np.unique(draw, return_inverse=True)
    part, out = _Counts.of(val, unseen, group), _Counts.of(train, val, group)

    def statistics(
        part_sums: Floats, out_sums: Floats, trained: Floats, records: Floats
    ) -> Statistics:
        levels = part.terms(part_sums / records[:, None]), out.terms(out_sums / records[:, None])
        bounds = gap_bounds(trained / records, *levels) if loss_range else moment_bounds(*levels)
        values = {("bound", name): bound * (high - low) for name, bound in bounds.items()}
        for name, level in zip(LEVELS, levels, strict=True):
            values |= {(name, term): value for term, value in vars(level).items()}
            values[name, "diff_sq"] = level.diff_sq * (high - low) ** 2
        return values

    trained, records = sum_by_draw(train.sum(axis=(1, 2)), draw), np.bincount(group) * train[0].size
    sums = part.by_draw, out.by_draw, trained, records
    withheld = OF_SECOND_MOMENT if is_graded(selected) else ()
    span = high - low if loss_range else np.inf
    estimates = {}
    for (level, name), replicates in statistics(*map(leave_each_out, sums)).items():
        estimate = _of_bound(replicates) if level == "bound" else _of_term(replicates)
        shown = estimate.without_interval() if name in withheld else estimate
        estimates[level, name] = shown.cut(_range_of(name, span))
    return Cmi.from_estimates(estimates)


def _of_bound(replicates: Floats) -> Estimate:
    return Estimate.from_replicates(replicates, inflated=True, hidden=(0, HIDDEN_SKEW))


def _of_term(replicates: Floats) -> Estimate:
    """Estimate a term, with the interval of its root squared.

    A term grows with the square of a small gap. So its own standard error vanishes just where the
    draws measure it too low, and that of its root does not.
    """
    estimate, root = Estimate.from_replicates(replicates), _of_bound(np.sqrt(replicates.clip(0)))
    if root.low is None or root.high is None:
        return estimate
    return replace(estimate, low=max(root.low, 0) ** 2, high=root.high**2)


def _range_of(name: str, span: float) -> Ends:
    """Return the range of a term or a bound, for losses that lie at most `span` apart."""
    if name.startswith("mi_"):
        return 0, np.log(2)
    return 0, {"chi2_diff": 1, "diff_sq": span**2, "js": span, "kl": span}.get(name, np.inf)


def is_graded(losses: Floats) -> bool:
    """Whether they have more than two values. Each further one is a chance to find a pattern."""
    return bool(((losses != losses.min()) & (losses != losses.max())).any())


@dataclass(frozen=True)
class _Counts:
    """One level's losses (x, y) counted in each draw: the pairs, and then the differences."""

    by_draw: Floats  # [draw, symbols^2 + differences]
    symbols: int
    differences: Floats

    @classmethod
    def of(cls, x: Floats, y: Floats, group: NDArray[np.intp]) -> Self:
        alphabet = symbols.alphabet(np.stack([x, y]))
        pairs = symbols.pairs(x, y, alphabet)
        if len(pairs) == 1:  # every loss is a symbol
            values, index = differences(alphabet)
            gaps = [replace(pairs[0], index=index[pairs[0].index])]
        else:  # a difference of rounded losses would lose the small ones
            sizes = symbols.alphabet(np.abs(y - x))
            values = np.unique([-sizes, sizes])
            gaps = symbols.split(y - x, values)
        by_draw = [
            symbols.count(shares, group[:, None, None], group.max() + 1, size)
            for shares, size in ((pairs, len(alphabet) ** 2), (gaps, len(values)))
        ]
        return cls(np.hstack(by_draw), len(alphabet), values)

    def terms(self, laws: Floats) -> Terms:
        joint, forward = np.split(laws, [self.symbols**2], axis=1)
        return terms_of_laws(
            joint.reshape(-1, self.symbols, self.symbols), forward, self.differences
        )
