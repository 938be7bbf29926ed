"""The three risks, and the gaps between them."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import (
    ENDLESS,
    UNSEEN_EVENTS,
    Ends,
    Estimate,
    Estimates,
    mean_replicates,
    of_difference,
    satterthwaite,
)

RISKS = ("train", "val", "unseen")
GAP_SIGNS = {"participation": (0, -1, 1), "out_of_sample": (-1, 1, 0), "total": (-1, 0, 1)}
GAPS = tuple(GAP_SIGNS)
LEVELS = ("participation", "out_of_sample")  # the two gaps that add up to the total
# Now and then the unseen clients hold what no participant has, such as a class, and a few draws
# may lack that case. This much skew is allowed for on the worse side. Chosen by simulation.
HIDDEN_SKEW = 1.0
# The worse side leaves room for this many more losses as large as the largest that was seen.
MISSED_LOSSES = 2


def losses_by_role(loss: NDArray[Any], V: NDArray[Any], U: NDArray[Any]) -> Floats:
    """The losses [3, R, K, n] that the bits choose for each of `RISKS` from loss[R, K, 2, n, 2].

    `train` and `val` are the two columns of the client that V selects. `unseen` is the held-out
    column of the other client.

    >>> loss = np.arange(4).reshape(1, 1, 2, 1, 2)
    >>> losses_by_role(loss, V=np.array([[1]]), U=np.zeros((1, 1, 2, 1))).ravel().tolist()
    [2.0, 3.0, 1.0]
    """
    trained = np.where(U, loss[..., 1], loss[..., 0])
    held_out = np.where(U, loss[..., 0], loss[..., 1])
    second = V[:, :, None]
    return np.array(
        [
            np.where(second, trained[:, :, 1], trained[:, :, 0]),
            np.where(second, held_out[:, :, 1], held_out[:, :, 0]),
            np.where(second, held_out[:, :, 0], held_out[:, :, 1]),
        ],
        dtype=float,
    )


class RiskSource(Protocol):
    """Whatever estimates the risks and gaps: over draws, beyond a pool, or at its own sites."""

    @property
    def risk(self) -> Estimates: ...
    @property
    def gap(self) -> Estimates: ...
    @property
    def gap_difference(self) -> Estimate: ...


def risk_and_gap(source: RiskSource) -> dict[str, Estimates]:
    return {"risk": source.risk, "gap": source.gap}


def contrast(risks: Floats, signs: ArrayLike) -> Floats:
    """A signed sum of each row of risks [row, 3]. One that it does not use may be NaN."""
    terms = _signed(risks, signs)
    sums = terms.sum(axis=1)
    # Rounding alone can give a gap of 1e-17 with no spread, which would be told from zero.
    sums[np.abs(sums) <= 1e-12 * np.abs(terms).sum(axis=1)] = 0
    return sums


def _signed(risks: Floats, signs: ArrayLike) -> Floats:
    return np.where(signs, risks * np.asarray(signs), 0)


@dataclass(frozen=True)
class Unobserved:
    """What the runs may have missed, so that the spread between them cannot show it."""

    records: Floats = field(default_factory=lambda: np.full(3, np.inf))  # behind each risk
    largest: float = 0.0  # how far apart the held-out losses lie. A heavy tail holds more like that
    is_zero_one: bool = False  # then all the records may agree by chance, and show no spread
    rare_set: float = 0.0  # what a set of unseen clients that no run had may add to their risk
    in_one_run: float = np.inf  # the records that one run scores

    def __or__(self, other: Self) -> "Unobserved":
        """Return what either may have missed."""
        return Unobserved(
            np.minimum(self.records, other.records),
            max(self.largest, other.largest),
            self.is_zero_one and other.is_zero_one,
            max(self.rare_set, other.rare_set),
            min(self.in_one_run, other.in_one_run),
        )

    def beyond_pool(self) -> Self:
        """Return what a pool may lack of a wider population. More runs add no records to it."""
        # The room that all of a run's records would leave fell short under a heavy tail.
        return replace(self, records=np.full(3, self.in_one_run / 2), rare_set=0.0)

    def lengthen(self, estimate: Estimate, roles: NDArray[np.bool_], worse: Floats) -> Estimate:
        """Lengthen the interval of a sum of the risks in `roles`.

        `worse` holds, for the lower and the upper side, 1 if a missed loss moves it that way.
        """
        if estimate.low is None:
            return estimate
        records = self.records[roles].min()
        room = MISSED_LOSSES * self.largest / records + (self.rare_set if roles[2] else 0)
        least = UNSEEN_EVENTS / records if self.is_zero_one else 0
        return estimate.resized(lambda sides: np.maximum(sides + room * worse, least))


@dataclass(frozen=True)
class Risks:
    """The three risks with their jackknife, from which each risk and gap gets its interval.

    >>> Risks.of_runs(np.array([[0.0, 0.25, 0.75]]), draw=[0]).gap["participation"]
    Estimate(value=0.5, se=None, low=None, high=None)
    """

    replicates: Floats  # [1 + draw, 3]: from all the draws, then without each. No row, no run
    dof: Floats | None = None  # [3]: each risk's degrees of freedom, if not the draws' own
    sign: int = 1  # -1 where higher is better, so that a positive gap is always worse
    for_gaps: Floats | None = None  # other replicates to take the gaps from, as centred ones
    has_intervals: bool = True
    is_difference: bool = False  # then the rare, bad draw may lie on either side
    ends: Ends = ENDLESS  # the range of a risk
    unobserved: Unobserved = field(default_factory=Unobserved)

    @classmethod
    def of_runs(cls, by_run: Floats, draw: ArrayLike) -> Self:
        """From every run's three risks [R, 3]."""
        return cls(mean_replicates(by_run, draw))

    def __sub__(self, other: Self) -> Self:
        """The paired difference from other risks of the same runs."""
        return replace(
            self,
            replicates=self.replicates - other.replicates,
            for_gaps=self.gap_replicates - other.gap_replicates,
            is_difference=True,
            ends=(self.ends[0] - other.ends[1], self.ends[1] - other.ends[0]),
            unobserved=self.unobserved | other.unobserved,
        )

    @property
    def gap_replicates(self) -> Floats:
        return self.replicates if self.for_gaps is None else self.for_gaps

    @property
    def risk(self) -> Estimates:
        return {
            name: self._estimate(self.replicates, signs, worse=self.sign).cut(self.ends)
            for name, signs in zip(RISKS, np.eye(3), strict=True)
        }

    @property
    def gap(self) -> Estimates:
        ends = of_difference(self.ends)
        return {
            name: self._estimate(self.gap_replicates, self.sign * np.array(signs), 1).cut(ends)
            for name, signs in GAP_SIGNS.items()
        }

    @property
    def gap_difference(self) -> Estimate:
        """The participation gap less the out-of-sample gap."""
        estimate = self._estimate(self.gap_replicates, self.sign * np.array([1, -2, 1]), worse=0)
        return estimate.cut(of_difference(of_difference(self.ends)))

    def _estimate(self, replicates: Floats, signs: Floats, worse: int) -> Estimate:
        """Estimate a signed sum of the risks.

        `worse` is 1 if a missed loss would raise it, -1 if it would lower it, and 0 if either.
        """
        terms, dof = _signed(replicates, signs), np.inf
        if self.dof is not None and len(terms) > 1 and (spread := terms[1:].var(axis=0)).any():
            dof = satterthwaite(spread, self.dof)
        sides = np.ones(2) if self.is_difference else np.array([worse <= 0, worse >= 0], float)
        hidden = HIDDEN_SKEW * abs(signs[2]) * sides / sides.sum()
        estimate = Estimate.from_replicates(
            contrast(replicates, signs), dof=dof, hidden=tuple(hidden.tolist())
        )
        if not self.has_intervals:
            return estimate.without_interval()
        return self.unobserved.lengthen(estimate, signs != 0, sides)
