"""Results client by client."""

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import pools
from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analysis.intervals import Estimate, mean_replicates, percentile, sum_by_draw
from fedcmi_flwr.analysis.metrics import of_tally
from fedcmi_flwr.results.findings import Estimates
from fedcmi_flwr.results.risks import ClientMeans, loss_ends
from fedcmi_flwr.results.selection import Selection

PERCENTILES = (5, 25, 50, 75, 95)  # those of Yuan et al.


def percentiles(means: ClientMeans, selection: Selection) -> dict[str, Estimates]:
    """Return percentiles across clients of their mean loss, in each role."""
    table = _percentiles(means, selection)
    ends = loss_ends(selection) if selection.runs else selection.ends
    return {
        name: {str(rank): row[role].cut(ends) for rank, row in zip(PERCENTILES, table, strict=True)}
        for role, name in enumerate(RISKS)
    }


def _percentiles(means: ClientMeans, selection: Selection) -> list[list[Estimate]]:
    """Return the estimates [percentile][role]."""
    if not selection.runs:
        return [[Estimate() for _ in RISKS] for _ in PERCENTILES]
    if selection.whole_pool:  # they describe these clients, and no interval for them holds
        values = pools.percentiles(means.of_pool(means.size.shape[1]), PERCENTILES)
        return [[Estimate.from_jackknife(value, []) for value in row] for row in values]
    if not selection.facts.design.supersample:  # of all the runs' new clients
        roles = np.moveaxis(means.loss, -1, 0)
        return [[percentile(role, rank) for role in roles] for rank in PERCENTILES]
    # Within a run every role has K clients of n records, so the roles' spreads compare.
    seated = np.sort(means.loss, axis=1)[:, : selection.study["population"]["clients"]]
    if selection.is_mean:  # then all that is NaN has sorted last, and is cut off
        by_run = np.percentile(seated, PERCENTILES, axis=1).swapaxes(0, 1)
    else:
        by_run = np.array([pools.across(run, PERCENTILES) for run in seated])
    replicates = np.moveaxis(mean_replicates(by_run, selection.unit), 0, -1)
    return [list(map(Estimate.from_replicates, row)) for row in replicates]


def client_table(means: ClientMeans, selection: Selection) -> pd.DataFrame:
    """Each client's mean over the runs in each role. It has numbers, and names come when asked for.

    Without a pool every draw has clients of its own.
    """
    run, seat, role = np.nonzero(means.records)
    draws = np.array([0 if selection.facts.pool else each.draw for each in selection.runs], int)
    keys = {"draw": draws[run], "client": means.client[run, seat], "role": role}
    groups = pd.DataFrame(keys | {"records": means.records[run, seat, role]}).groupby([*keys])
    table = groups.records.agg(runs="size", records="max").reset_index()
    row = groups.ngroup().to_numpy()
    sums = (sum_by_draw(tally[run, seat, role], row) for tally in (means.total, means.weight))
    table["mean_loss"] = of_tally(*sums)
    return table.astype(dict.fromkeys(["draw", "client", "runs"], np.int32) | {"role": np.int8})
