"""Results client by client."""

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import pools
from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, mean_replicates, percentile, sum_by_draw
from fedcmi_flwr.analysis.metrics import of_tally
from fedcmi_flwr.results.objects import Estimates
from fedcmi_flwr.results.risks import ClientMeans
from fedcmi_flwr.results.selection import Selection

PERCENTILES = (5, 25, 50, 75, 95)  # those of Yuan et al.


def percentiles(means: ClientMeans, selection: Selection) -> dict[str, Estimates]:
    """Percentiles across clients of their mean loss, in each role."""
    replicates: Floats | None = None
    if not selection.runs:
        replicates = np.empty((0, len(PERCENTILES), len(RISKS)))
    elif selection.whole_pool:
        stack = pools.over_runs(means.total, means.weight, selection.unit)
        replicates = pools.percentiles(stack, PERCENTILES)
    elif selection.facts.design.supersample:
        # Within a run every role has K clients of n records, so the roles' spreads compare.
        seated = np.sort(means.loss, axis=1)[:, : selection.study["population"]["clients"]]
        if selection.is_mean:  # then all that is NaN has sorted last, and is cut off
            by_run = np.percentile(seated, PERCENTILES, axis=1).swapaxes(0, 1)
        else:
            by_run = np.array([pools.across(own, PERCENTILES) for own in seated])
        replicates = mean_replicates(by_run, selection.unit)
    return {
        name: {
            str(rank): percentile(means.loss[..., role], rank)  # of all the runs' new clients
            if replicates is None
            else Estimate.from_replicates(replicates[:, at, role])
            for at, rank in enumerate(PERCENTILES)
        }
        for role, name in enumerate(RISKS)
    }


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
    sums = (sum_by_draw(own[run, seat, role], row) for own in (means.total, means.weight))
    table["mean_loss"] = of_tally(*sums)
    return table.astype(dict.fromkeys(["draw", "client", "runs"], np.int32) | {"role": np.int8})
