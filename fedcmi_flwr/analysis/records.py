"""Intervals over records: for each client of a pool, and for all of these clients together.

A record's influence is how far it moves its client's metric, over all the runs that scored it. For
a loss this gives Student's interval on the records' mean losses, and for AUC that of DeLong, DeLong
and Clarke-Pearson (1988). Influences subtract, which pairs two models record by record.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedcmi_flwr.analysis.gaps import GAP_SIGNS, MISSED_LOSSES, RISKS
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import (
    CONFIDENCE,
    Ends,
    Estimate,
    Estimates,
    of_difference,
    ratio,
)
from fedcmi_flwr.analysis.metrics import Tally, of_sums
from fedcmi_flwr.analysis.pools import average

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class ByClient:
    """A metric of each client in one role, or NaN."""

    value: Floats  # [client]
    effective: Floats  # [client]: the records that would measure a plain mean as well
    dof: Floats  # [client]
    owner: Integers  # [record]
    influence: Floats  # [record]
    is_count: bool  # of errors or of pairs, and not a continuous loss
    # [model, client]: how far each model that left a client out lies from their mean, or NaN. The
    # squares add up to the variance that comes from the other clients' training records.
    training_noise: Floats | None = None
    paired: bool = False
    # False for calibration. Two models' calibration differs by the luck of their training records,
    # which no influence shows, so such a difference gets no interval.
    can_be_paired: bool = True
    # Where sites sent only sums, `influence` has the right squares and products but no record's
    # value. Then this is, for each client, the most that one record's can be of their norm.
    peak: Floats | None = None

    @classmethod
    def of(
        cls, runs: Callable[[], Iterable[tuple[Integers, Tally]]], owner: Integers, clients: int
    ) -> Self:
        """`runs()` gives each run's records, as positions in `owner`, with their tally."""
        tallies = (np.array(tally.sums(owner[records], clients)) for records, tally in runs())
        total, weight = sum(tallies, np.zeros((2, clients, 1)))
        means, strata = np.nan_to_num(ratio(total, weight)), (weight > 0).sum(axis=1)
        share = np.nan_to_num(ratio(np.ones_like(weight), weight * strata[:, None]))
        influence, counts, order = np.zeros(len(owner)), np.zeros_like(weight), 1
        met, is_count = np.zeros(len(owner), bool), True
        for records, tally in runs():
            cell, order = (owner[records][:, None], tally.stratum), tally.order
            moves = order * (tally.value - means[cell]) * tally.weight * share[cell]
            influence[records] += moves.sum(axis=1)
            counts += replace(tally, weight=~met[records, None]).sums(owner[records], clients)[1]
            met[records] = True
            is_count = is_count and tally.is_count
        rarity = np.nansum(ratio((weight > 0) * 1.0, counts), axis=1)
        effective = ratio((strata / order) ** 2, rarity)
        # The rarest classes make most of the variance, so they also limit how well it is known.
        dof = np.minimum(effective, ratio(strata * 1.0, rarity)) - 1
        return cls(of_sums(total, weight), effective, dof, owner, influence, is_count)

    @classmethod
    def without_intervals(cls, value: Floats, records: NDArray[Any]) -> Self:
        """Return values that come from sums, which do not show how the records spread."""
        effective, unknown = np.where(records > 0, records, np.nan), np.full(len(value), np.nan)
        return cls(value, effective, unknown, np.empty(0, int), np.empty(0), is_count=False)

    @property
    def variance(self) -> Floats:
        """That of each client's value, from its records."""
        return np.bincount(self.owner, self.influence**2, len(self.value)).astype(float)

    def mapped(self, function: Callable[[Floats], Floats], at: Floats) -> Self:
        """Apply a function by its tangents `at` a value for each client (the delta method)."""
        gradient = np.nan_to_num((function(at * (1 + 1e-6)) - function(at)) / (1e-6 * at + 1e-300))
        return replace(
            self,
            value=function(at) + gradient * (self.value - at),
            influence=self.influence * gradient[self.owner],
            training_noise=None if self.training_noise is None else self.training_noise * gradient,
        )

    def __sub__(self, other: Self) -> Self:
        have_intervals = self.influence.shape == other.influence.shape
        if not (have_intervals and self.can_be_paired):
            return self.without_intervals(self.value - other.value, np.nan_to_num(self.effective))
        noise = self.training_noise
        if other.training_noise is not None:
            noise = -other.training_noise if noise is None else noise - other.training_noise
        return replace(
            self,
            value=self.value - other.value,
            effective=np.minimum(self.effective, other.effective),
            dof=np.minimum(self.dof, other.dof),
            influence=self.influence - other.influence,
            is_count=self.is_count and other.is_count,
            training_noise=noise,
            paired=True,
        )

    def interval(self, ends: Ends) -> tuple[Floats, Floats]:
        """Return the lows and highs of the 95% intervals, given the range of the values.

        Records that happen to agree show no spread. So the interval of a count leaves room for the
        share of other records that so few could have missed. That of a continuous loss leaves room
        for more records like its most extreme, since a heavy tail hides them.
        """
        dof = np.where(self.dof > 0.999, self.dof, np.nan)
        side = _student(dof) * np.sqrt(self.variance * (1 + 1 / dof))
        if self.training_noise is not None:
            models = np.isfinite(self.training_noise).sum(axis=0)
            variance = np.nansum(self.training_noise**2, axis=0)
            side = np.hypot(side, _student(models - 1.0) * np.sqrt(variance))

        def towards(end: float, sign: int) -> Floats:
            room = sign * (end - self.value)
            if self.is_count:
                missed = 1 - ((1 - CONFIDENCE) / 2) ** (1 / self.effective)
                length = np.maximum(side, missed * np.minimum(room, 1))
            else:
                length = side + MISSED_LOSSES * self._largest_influence(sign)
            return self.value + sign * np.minimum(length, np.maximum(room, 0))

        return towards(ends[0], -1), towards(ends[1], 1)

    def _largest_influence(self, sign: int) -> Floats:
        if self.peak is not None:
            return self.peak * np.sqrt(self.variance)
        largest = np.zeros(len(self.value))
        moves = np.abs(self.influence) if self.paired else sign * self.influence
        np.maximum.at(largest, self.owner, moves)
        return largest

    def overall(self, weight: Floats, ends: Ends) -> Estimate:
        """Estimate the weighted mean of the clients, with the interval for these very clients."""
        known = ~np.isnan(self.value)
        if not known.any():
            return Estimate()
        share = np.where(known, weight, 0) / weight[known].sum()
        effective = 1 / np.nansum(share**2 / self.effective, keepdims=True)
        # Each client's influences are about its own mean, which takes a degree of freedom.
        scale = share * np.sqrt(1 + 1 / np.fmax(self.dof, 1))
        noise = self.training_noise
        together = replace(
            self,
            value=average(self.value[None], share),
            effective=effective,
            dof=np.minimum(effective, np.nansum(self.dof[known])),
            owner=np.zeros_like(self.owner),
            influence=self.influence * scale[self.owner],
            training_noise=None if noise is None else np.nan_to_num(noise) @ share[:, None],
        )
        if self.peak is not None:
            largest = np.max(self._largest_influence(1) * scale, keepdims=True)
            together = replace(together, peak=np.nan_to_num(ratio(largest, together.variance**0.5)))
        (value,), (low,), (high,) = together.value, *together.interval(ends)
        estimate = Estimate(float(value), None, float(low), float(high))
        return estimate.without_interval() if np.isnan(low) else estimate


def training_noise(by_run: Floats, factor: float | Floats) -> Floats:
    """Return `ByClient.training_noise`, from each client's value [run, client] or NaN.

    The variance is `factor` times the sample variance of a client's values. Row k of the result
    is of the k-th run that left the client out.
    """
    counts = (~np.isnan(by_run)).sum(axis=0)
    order = np.argsort(np.isnan(by_run), axis=0, kind="stable")[: counts.max()]
    deviations = np.take_along_axis(by_run, order, axis=0) - average(by_run.T, 1)
    return deviations * np.sqrt(factor / np.maximum(counts - 1, 1))


@dataclass(frozen=True)
class SiteRisks:
    """The risks and gaps of a pool's own sites, with intervals for new records at those sites."""

    roles: tuple[ByClient, ...]  # for each of `RISKS`
    weight: Floats  # [client]
    sign: int
    ends: Ends

    def __sub__(self, other: Self) -> Self:
        roles = tuple(new - old for new, old in zip(self.roles, other.roles, strict=True))
        return replace(self, roles=roles, ends=of_difference(self.ends))

    @property
    def risk(self) -> Estimates:
        roles = zip(RISKS, self.roles, strict=True)
        return {name: role.overall(self.weight, self.ends) for name, role in roles}

    @property
    def gap(self) -> Estimates:
        gaps = {}
        for name, signs in GAP_SIGNS.items():
            gap = self.roles[signs.index(self.sign)] - self.roles[signs.index(-self.sign)]
            gaps[name] = gap.overall(self.weight, of_difference(self.ends))
        return gaps

    @property
    def gap_difference(self) -> Estimate:
        """The participation gap less the out-of-sample gap."""
        train, val, unseen = self.roles
        participation, out_of_sample = (unseen - val, val - train)[:: self.sign]
        ends = of_difference(of_difference(self.ends))
        return (participation - out_of_sample).overall(self.weight, ends)


def _student(dof: Floats) -> Floats:
    return stdtrit(dof, (1 + CONFIDENCE) / 2)
