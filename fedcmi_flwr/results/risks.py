"""From each record's loss to each client's mean, and to a point's risks."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis import centring, pools
from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.metrics import of_tally, ratio
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.selection import Selection

# With fewer, the runs lean on each other more than the jackknife can see.
RUNS_TO_CENTRE = 8


@dataclass(frozen=True)
class ClientMeans:
    """The clients of each run, in the order of their ids."""

    client: NDArray[np.int64]  # [run, client]
    size: Floats  # [run, client]
    records: NDArray[np.int32]  # [run, client, 3]: how many it has as each of `RISKS`
    total: Floats  # [run, client, 3, stratum]: with `weight`, the tally of `metrics.Terms`
    weight: Floats

    @classmethod
    def of(cls, selection: Selection) -> Self:
        runs, pool = selection.runs, selection.facts.pool or []
        seats = len(pool) if selection.whole_pool else 0
        shape = len(runs), seats or (len(np.unique(runs[0].table.client)) if runs else 0)
        client, size = np.empty(shape, np.int64), np.empty(shape)
        records = np.empty((*shape, 3), np.int32)
        total, weight = np.empty((2, *shape, 3, selection.terms(runs[0]).strata if runs else 1))
        for at, run in enumerate(runs):
            table = run.table
            client[at], seat = (
                (np.arange(seats), table.client.astype(np.int64))
                if seats
                else np.unique(table.client, return_inverse=True)
            )
            key, cells = seat * len(Role) + selection.roles(run), shape[1] * len(Role)
            # Each role's weights add up to the client's size, and some role is never empty.
            sizes = np.bincount(seat * len(Role) + table.role, table.weight, cells)
            size[at] = sizes.reshape(-1, len(Role)).max(axis=1).round()
            records[at] = np.bincount(key, minlength=cells).reshape(-1, len(Role))[:, :3]
            total[at], weight[at] = (
                own.reshape(shape[1], len(Role), -1)[:, :3]
                for own in selection.terms(run).tally(key, cells)
            )
        return cls(client, size, records, total, weight)

    @cached_property
    def loss(self) -> Floats:
        """[run, client, 3]: the mean loss in each role, or NaN."""
        return of_tally(self.total, self.weight)

    def of_pool(self, clients: int) -> Floats:
        """[client, 3]: the means over all the runs, for each of a pool's clients."""
        sums = np.zeros((2, clients, *self.total.shape[2:]))
        for client, *tally in zip(self.client, self.total, self.weight, strict=True):
            sums[:, client] += tally
        return of_tally(*sums)


def is_centred(selection: Selection) -> bool:
    """Whether every run has every record, and chance decides how often each is held out."""
    facts = selection.facts
    by_chance = selection.whole_pool and not (facts.design.block or facts.alone)
    return by_chance and selection.is_mean and len(selection.runs) >= RUNS_TO_CENTRE


def risks_of(
    selection: Selection, means: ClientMeans | None = None, *, weighted: bool = True
) -> Risks:
    """The risks with clients `weighted` by their size, or else counting once."""
    return replace(_risks(selection, means, weighted), sign=selection.sign)


def _risks(selection: Selection, means: ClientMeans | None, weighted: bool) -> Risks:
    if (selection.facts.design.supersample and selection.is_mean) or not selection.runs:
        return Risks.of_runs(run_risks(selection), selection.unit)
    means = means or ClientMeans.of(selection)
    size = means.size if weighted else np.ones_like(means.size)
    if not selection.whole_pool:
        # Each run has new clients, all of one size, so no client has a mean over runs.
        by_run = pools.average(means.loss.transpose(0, 2, 1), size[:, None])
        return Risks.of_runs(by_run, selection.unit)
    # A gap measured on a few clients could otherwise move a risk out of the loss's range.
    low, high = selection.ends
    ends = float(np.nanmin(means.loss, initial=low)), float(np.nanmax(means.loss, initial=high))
    runs, pool = selection.runs, (means.weight, selection.unit, size.max(axis=0), ends)
    risks = pools.risks(means.total, *pool)
    if not is_centred(selection):
        return risks
    losses, client = list(map(selection.losses, runs)), runs[0].table.client
    luck = centring.luck(losses, lambda at: selection.roles(runs[at]), client)
    return replace(risks, centred=pools.risks(means.total - luck[..., :3, None], *pool).replicates)


def run_risks(selection: Selection) -> Floats:
    """Every run's mean loss [R, 3] in each role, which in a supersample are its risks."""
    found = np.full((len(selection.runs), len(RISKS)), np.nan)
    for row, run in zip(found, selection.runs if selection.is_mean else [], strict=False):
        total, count = (
            np.bincount(run.table.role, own, 3) for own in (selection.losses(run), None)
        )
        row[:] = ratio(total, count)[:3]
    return found
