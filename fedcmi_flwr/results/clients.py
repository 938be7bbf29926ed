"""Results client by client."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import pools
from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.intervals import Estimate, mean_replicates, sum_by_draw
from fedcmi_flwr.analysis.metrics import of_tally
from fedcmi_flwr.results.findings import Estimates
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import Selection

PERCENTILES = (5, 25, 50, 75, 95)  # those of Yuan et al.
QUARTILES = (25, 50, 75)


def percentiles(means: ClientMeans, selection: Selection) -> dict[str, Estimates]:
    """Return percentiles across clients of their mean loss, in each role.

    Only a supersample's quartiles have intervals. No other was found to hold.
    """
    if not selection.runs:
        rows = [dict.fromkeys(RISKS, Estimate()) for _ in PERCENTILES]
    elif selection.facts.design.supersample:
        rows = _within_runs(means, selection)
    else:
        if selection.whole_pool:
            values = pools.percentiles(means.of_pool(means.size.shape[1]), PERCENTILES)
        else:  # of all the runs' new clients
            values = pools.across(means.loss.reshape(-1, len(RISKS)), PERCENTILES)
        rows = [Risks(row[None]).risk for row in values]
    ranks = list(zip(PERCENTILES, rows, strict=True))
    return {name: {str(rank): row[name] for rank, row in ranks} for name in RISKS}


def _within_runs(means: ClientMeans, selection: Selection) -> list[Estimates]:
    """Return the mean of the runs' percentiles. Every role has K clients of n records there."""
    population = selection.study["population"]
    seated = np.sort(means.loss, axis=1)[:, : population["clients"]]
    if selection.is_mean:  # then all that is NaN has sorted last, and is cut off
        by_run = np.percentile(seated, PERCENTILES, axis=1).swapaxes(0, 1)
    else:
        by_run = np.array([pools.across(run, PERCENTILES) for run in seated])
    risks, rows = risks_of(selection, means), []
    # A percentile rests on about one client of each run.
    unobserved = replace(risks.unobserved, records=risks.unobserved.records / population["clients"])
    for column, rank in enumerate(PERCENTILES):
        replicates = mean_replicates(by_run[:, column], selection.unit)
        row = replace(risks, replicates=replicates, unobserved=unobserved).risk
        if rank not in QUARTILES:
            row = {name: estimate.without_interval() for name, estimate in row.items()}
        rows.append(row)
    return rows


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
