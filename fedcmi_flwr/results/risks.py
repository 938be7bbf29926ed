"""From each record's loss to each client's mean, and to a point's risks."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcmi_flwr.analysis import pools
from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.selection import Selection


@dataclass(frozen=True)
class ClientMeans:
    """The clients of each run, in the order of their ids."""

    client: NDArray[np.int64]  # [run, client]
    size: Floats  # [run, client]
    records: NDArray[np.int32]  # [run, client, 3]: how many it has as each of `RISKS`
    loss: Floats  # [run, client, 3]: their mean loss, or NaN

    @classmethod
    def of(cls, selection: Selection) -> Self:
        seats = len(np.unique(selection.runs[0].table.client)) if selection.runs else 0
        shape = len(selection.runs), seats
        client, size = np.empty(shape, np.int64), np.empty(shape)
        records, total = np.empty((*shape, 3), np.int32), np.empty((*shape, 3))
        for at, run in enumerate(selection.runs):
            key = run.table.client.astype(np.int64) * len(Role) + selection.roles(run)
            cells = len(Role) * (int(run.table.client.max()) + 1)
            held_out = (run.table.role == Role.VAL) | (run.table.role == Role.UNSEEN)
            counts, losses, weights = (
                np.bincount(key, column, cells).reshape(-1, len(Role))
                for column in (None, selection.losses(run), run.table.weight * held_out)
            )
            client[at] = seated = np.flatnonzero(counts.any(axis=1))
            size[at] = weights[seated].sum(axis=1).round()
            records[at], total[at] = counts[seated, :3], losses[seated, :3]
        return cls(client, size, records, total / np.where(records, records, np.nan))


def risks_of(selection: Selection, *, weighted: bool = True) -> Risks:
    """The risks with clients `weighted` by their size, or else counting once."""
    if selection.facts.design.supersample or not selection.runs:
        return Risks.of_runs(run_risks(selection), selection.unit)
    means = ClientMeans.of(selection)
    weight = means.size if weighted else np.ones_like(means.size)
    if selection.whole_pool:
        ends = selection.facts.losses[selection.loss]
        return pools.risks(means.loss, selection.unit, weight[0], *ends)
    # Each run has new clients, all of one size, so no client has a mean over runs.
    by_run = pools.average(means.loss.transpose(0, 2, 1), weight[:, None])
    return Risks.of_runs(by_run, selection.unit)


def run_risks(selection: Selection) -> Floats:
    """Every run's mean loss [R, 3] in each role, which in a supersample are its risks."""
    found = np.empty((len(selection.runs), len(RISKS)))
    for row, run in zip(found, selection.runs, strict=True):
        role = run.table.role
        row[:] = np.bincount(role, selection.losses(run))[:3] / np.bincount(role)[:3]
    return found
