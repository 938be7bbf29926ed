"""The default estimator: one distribution for each level, of all runs, clients and records."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis import symbols
from fedcmi_flwr.analysis.bounds import BOUNDS, gap_bounds, moment_bounds
from fedcmi_flwr.analysis.gaps import HIDDEN_SKEW, LEVELS
from fedcmi_flwr.analysis.information import Floats, Terms, differences, terms_of_distributions
from fedcmi_flwr.analysis.intervals import Ends, Estimate, leave_each_out, sum_by_draw

# With a continuous loss they get no interval: a few huge losses that no run met may decide them.
OF_SECOND_MOMENT = ("chi2", "moment", "diff_sq")


@dataclass(frozen=True)
class Cmi:
    """What an estimator finds. Bounds are on the total gap, in the loss's own units."""

    terms: dict[str, dict[str, Estimate]]  # by level, then by term
    gap_bound: dict[str, Estimate]  # each of BOUNDS, undefined where it does not apply
    # For each bound of a biased estimator, two gauges of its bias: how far it lies "over_pooled",
    # and what it comes to "by_chance", from bits that had no part in the training.
    bias: dict[str, dict[str, float]] = field(default_factory=dict)
    is_continuous: bool = False  # whether the loss has more than two values

    @classmethod
    def from_estimates(cls, estimates: dict[tuple[str, str], Estimate]) -> "Cmi":
        """Sort estimates whose keys are (level, term) or ("bound", name)."""
        terms: dict[str, dict[str, Estimate]] = {level: {} for level in LEVELS}
        for (level, name), estimate in estimates.items():
            if level in LEVELS:
                terms[level][name] = estimate
        return cls(terms, {name: estimates.get(("bound", name), Estimate()) for name in BOUNDS})


def pooled(selected: Floats, draw: ArrayLike, loss_range: Ends | None) -> Cmi:
    """Plug each level's empirical distribution into its terms, given `gaps.losses_by_role`.

    The losses must lie within `loss_range`. With None, only `chi2` and `moment` are given.

    >>> memoriser = np.array([0.0, 1.0, 1.0]).reshape(3, 1, 1, 1)
    >>> round(pooled(memoriser, [0], (0, 1)).terms["out_of_sample"]["mi_single"].value, 4)
    0.6931
    """
    low, high = loss_range or (0.0, 1.0)
    train, val, unseen = (selected - low) / (high - low)
    _, group = np.unique(draw, return_inverse=True)
    levels = _Counts.of(val, unseen, group), _Counts.of(train, val, group)
    trained, records = sum_by_draw(train.sum(axis=(1, 2)), draw), np.bincount(group) * train[0].size
    is_continuous = ((selected != selected.min()) & (selected != selected.max())).any()
    return _estimate(*levels, trained, records, loss_range, bool(is_continuous))


def pooled_from_tables(
    grid: Floats, pairs: Floats, unseen: Floats, draw: ArrayLike, loss_range: Ends | None
) -> Cmi:
    """Return `pooled` from each run's distributions on a grid of losses.

    `pairs` [run, G, G] is that of (train, val), and `unseen` is [run, G]. Clients and their records
    are paired at random, so the distribution of (val, unseen) is the product of the two.
    """
    low, high = loss_range or (0.0, 1.0)
    grid, val = (grid - low) / (high - low), pairs.sum(axis=1)
    part, out = (
        _Counts.of_tables(sum_by_draw(tables, draw), grid)
        for tables in (val[:, :, None] * unseen[:, None, :], pairs)
    )
    trained, runs = sum_by_draw(pairs.sum(axis=2) @ grid, draw), sum_by_draw(val.sum(axis=1), draw)
    return _estimate(part, out, trained, runs, loss_range, is_continuous=len(grid) > 2)


def of_client_means(val: Floats, unseen: Floats, draw: ArrayLike) -> Cmi:
    """Return the participation terms of clients' mean losses [run, client], which may be NaN.

    They are I(mean loss; V) and its kin. There is nothing on U, and so no bound.
    """
    both = np.stack([val, unseen])
    grid, shares = symbols.alphabet(both[~np.isnan(both)]), []
    for means in both:
        run, _ = known = np.nonzero(~np.isnan(means))
        counts = symbols.count(symbols.split(means[known], grid), run, len(means), len(grid))
        shares.append(counts / counts.sum(axis=1, keepdims=True))
    cmi = pooled_from_tables(grid, shares[0][:, :, None] * np.eye(len(grid)), shares[1], draw, None)
    terms = cmi.terms["participation"].items()
    return Cmi.from_estimates({("participation", name): term for name, term in terms})


def _estimate(
    part: "_Counts",
    out: "_Counts",
    trained: Floats,
    records: Floats,
    loss_range: Ends | None,
    is_continuous: bool,
) -> Cmi:
    """Jackknife the terms and bounds, from sums by draw of losses that are scaled to [0, 1]."""
    scale, counts = loss_range[1] - loss_range[0] if loss_range else 1.0, leave_each_out(records)
    levels = [level.terms(leave_each_out(level.by_draw) / counts[:, None]) for level in (part, out)]
    train = leave_each_out(trained) / counts
    bounds = gap_bounds(train, *levels) if loss_range else moment_bounds(*levels)
    estimates = {("bound", name): _of_bound(bound * scale) for name, bound in bounds.items()}
    for level, terms in zip(LEVELS, levels, strict=True):
        scaled = replace(terms, diff_sq=terms.diff_sq * scale**2)
        estimates |= {(level, name): _of_term(rows) for name, rows in vars(scaled).items()}
    for (level, name), estimate in estimates.items():
        if is_continuous and name in OF_SECOND_MOMENT:
            estimates[level, name] = estimate.without_interval()
        else:
            estimates[level, name] = estimate.cut(_range_of(name, scale if loss_range else np.inf))
    return replace(Cmi.from_estimates(estimates), is_continuous=is_continuous)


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

    @classmethod
    def of_tables(cls, tables: Floats, grid: Floats) -> Self:
        values, index = differences(grid)
        pairs = tables.reshape(len(tables), -1)
        return cls(np.hstack([pairs, pairs @ np.eye(len(values))[index]]), len(grid), values)

    def terms(self, distributions: Floats) -> Terms:
        joint, forward = np.split(distributions, [self.symbols**2], axis=1)
        return terms_of_distributions(
            joint.reshape(-1, self.symbols, self.symbols), forward, self.differences
        )
