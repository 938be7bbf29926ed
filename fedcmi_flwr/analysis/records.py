"""Each client's own interval, which is over its records.

A record's influence is how far it moves its client's metric, over all the runs that scored it. For
a loss this gives Student's interval on the records' mean losses, and for AUC that of DeLong, DeLong
and Clarke-Pearson (1988). Influences subtract, which pairs two models record by record.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedcmi_flwr.analysis.beyond import Ends
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import CONFIDENCE
from fedcmi_flwr.analysis.metrics import Terms, of_tally, ratio

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class ByClient:
    """A metric of each client in one role, or NaN."""

    value: Floats  # [client]
    effective: Floats  # [client]: the records that would measure a plain mean as well
    freedom: Floats  # [client]
    owner: Integers  # [record]
    influence: Floats  # [record]
    paired: bool = False

    @classmethod
    def of(
        cls, runs: Callable[[], Iterable[tuple[Integers, Terms]]], owner: Integers, clients: int
    ) -> Self:
        """`runs()` gives each run's records, as positions in `owner`, with their terms."""
        tallies = (np.array(terms.tally(owner[records], clients)) for records, terms in runs())
        total, weight = sum(tallies, np.zeros((2, clients, 1)))
        means, strata = np.nan_to_num(ratio(total, weight)), (weight > 0).sum(axis=1)
        share = np.nan_to_num(ratio(np.ones_like(weight), weight * strata[:, None]))
        influence, counts, order = np.zeros(len(owner)), np.zeros_like(weight), 1
        met = np.zeros(len(owner), bool)
        for records, terms in runs():
            cell, order = (owner[records][:, None], terms.stratum), terms.order
            moves = order * (terms.value - means[cell]) * terms.weight * share[cell]
            influence[records] += moves.sum(axis=1)
            counts += replace(terms, weight=~met[records, None]).tally(owner[records], clients)[1]
            met[records] = True
        rarity = np.nansum(ratio((weight > 0) * 1.0, counts), axis=1)
        effective = ratio((strata / order) ** 2, rarity)
        # The rarest classes make most of the variance, so they also limit how well it is known.
        freedom = np.minimum(effective, ratio(strata * 1.0, rarity)) - 1
        return cls(of_tally(total, weight), effective, freedom, owner, influence)

    def __sub__(self, other: Self) -> Self:
        return replace(
            self,
            value=self.value - other.value,
            effective=np.minimum(self.effective, other.effective),
            freedom=np.minimum(self.freedom, other.freedom),
            influence=self.influence - other.influence,
            paired=True,
        )

    def interval(self, ends: Ends) -> tuple[Floats, Floats]:
        """The lows and highs of the 95% intervals, given the metric's range.

        Records that happen to agree show no spread. So an interval always leaves room for the share
        of other records that so few could have missed, at either end of the range.
        """
        freedom = np.where(self.freedom > 0.999, self.freedom, np.nan)
        squares = np.bincount(self.owner, self.influence**2, len(self.value))
        reach = stdtrit(freedom, (1 + CONFIDENCE) / 2) * np.sqrt(squares * (1 + 1 / freedom))
        missed = 1 - ((1 - CONFIDENCE) / 2) ** (1 / self.effective)
        if self.paired:  # two models' losses are far closer than the range lets them be
            ends, missed = (ends[0] - ends[1], ends[1] - ends[0]), missed * (reach < 1e-12)

        def towards(end: float, sign: int) -> Floats:
            room = sign * (end - self.value)
            if np.isinf(end):
                return self.value + sign * reach
            return self.value + sign * np.where(room < 0, reach, reach.clip(missed * room, room))

        return towards(ends[0], -1), towards(ends[1], 1)
