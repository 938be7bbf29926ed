"""The difference between any two points of an analysis, where comparisons pair only some."""

from dataclasses import dataclass, replace

import numpy as np

from fedcmi_flwr.analysis.beyond import MIN_CLIENTS
from fedcmi_flwr.analysis.intervals import Estimate, of_difference, student
from fedcmi_flwr.results import beyond
from fedcmi_flwr.results.objects import Analysis, Estimates, PointResult


@dataclass(frozen=True)
class Difference:
    """One point less another."""

    of: Estimates  # each risk and gap, by its name
    freedom: int

    def direction(self, name: str, claims: int = 1) -> int:
        """1 or -1 if the difference is clear, and else 0.

        Where it was picked from several `claims`, Bonferroni's rule lengthens its interval.
        """
        if self.freedom < 1:
            return 0
        factor = student(self.freedom, claims) / student(self.freedom)
        estimate = self.of[name].resized(lambda sides: sides * factor)
        if estimate.low is None or estimate.high is None:
            return 0
        return int(estimate.low > 0) - int(estimate.high < 0)


def difference(analysis: Analysis, new: PointResult, old: PointResult) -> Difference:
    """In a design of blocks it is for the wider population or, with few sites, for these sites."""
    if new._in_blocks or old._in_blocks:
        return _by_client(new, old)
    for found in analysis.comparisons:
        if {found.point, found.baseline} == {new.point, old.point}:
            of = found.risk | found.gap
            of = of if found.point == new.point else {k: _apart(_ZERO, v) for k, v in of.items()}
            return Difference(of, found.runs * new.draws // new.runs - 1)
    if not new._run_risks.draw.equals(old._run_risks.draw):
        return _unpaired(new, old, min(new.draws, old.draws))
    # Draws of one number may share their luck or not: their differences are independent anyway.
    change = new._risks - old._risks
    return Difference(change.risk | change.gap, new.draws - 1)


def _by_client(new: PointResult, old: PointResult) -> Difference:
    clients = min(own.beyond_pool.clients if own.beyond_pool else 0 for own in (new, old))
    if new._by_client is None or old._by_client is None or new._pool != old._pool:
        return _unpaired(new, old, clients)
    if clients < MIN_CLIENTS and new._site_risks and old._site_risks:
        if not np.array_equal(new._site_risks.weight, old._site_risks.weight):  # other records
            return _unpaired(new, old, clients)
        here = new._site_risks - old._site_risks
        return Difference(here.risk | here.gap, int(here.weight.sum()) - 1)
    scale = replace(new._risks, ends=of_difference(new._risks.ends))
    change = beyond.change(new._by_client - old._by_client, scale)
    return Difference(change["risk"] | change["gap"], clients - 1)


def _unpaired(new: PointResult, old: PointResult, units: int) -> Difference:
    """The intervals' sides add up, which is enough however the two points depend on each other."""
    ours, theirs = new.risk | new.gap, old.risk | old.gap
    return Difference({name: _apart(ours[name], theirs[name]) for name in ours}, units - 1)


_ZERO = Estimate(0, 0, 0, 0)


def _apart(new: Estimate, old: Estimate) -> Estimate:
    pairs = (new.value, old.value), (new.low, old.high), (new.high, old.low)
    value, low, high = (None if a is None or b is None else a - b for a, b in pairs)
    return Estimate(value, None, low, high)
