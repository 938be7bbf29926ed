"""How a point's losses spread over its clients. All but the spread by chance need only sums."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import pools
from fedcmi_flwr.analysis.gaps import RISKS, Risks
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import (
    Estimate,
    Estimates,
    mean_replicates,
    percentile,
    sum_by_draw,
)
from fedcmi_flwr.analysis.metrics import TARGETS, of_sums
from fedcmi_flwr.ledger import Run
from fedcmi_flwr.results.objects import WorstTenth
from fedcmi_flwr.results.selection import Selection

PERCENTILES = (5, 25, 50, 75, 95)  # those of Yuan et al.
QUARTILES = (25, 50, 75)
LEAST_CLIENTS = 10  # for a worst tenth
LEAST_FOR_INTERVAL = 40  # measurements: with 16, the interval held in only four trials of five
# Records are dealt anew until they have made enough clients for a percentile, or cost too much.
DEALT, MOST_DEALT = 2000, 10**6


def percentiles(selection: Selection, risks: Risks) -> dict[str, Estimates]:
    """Return percentiles across clients of their mean loss, in each role.

    Only a supersample's quartiles have intervals. No other was found to hold.
    """
    sums, rows = selection.sums, {}
    if selection.runs and selection.facts.design.supersample:
        by_run = np.array([pools.across(run, PERCENTILES) for run in sums.loss])
        # A percentile rests on about one client of each run, of the K in a role.
        records = risks.unobserved.records / selection.study["population"]["clients"]
        risks = replace(risks, unobserved=replace(risks.unobserved, records=records))
        for column, rank in enumerate(PERCENTILES):
            replicates = mean_replicates(by_run[:, column], selection.unit)
            rows[rank] = replace(risks, replicates=replicates, has_intervals=rank in QUARTILES).risk
    else:
        means = sums.loss.reshape(-1, len(RISKS))  # of all the runs' new clients
        if selection.whole_pool:
            means = sums.of_pool(sums.size.shape[1])
            if (both := pools.had_both(means)).any():  # the same clients in each role
                means = means[both]
        for rank, values in zip(PERCENTILES, pools.across(means, PERCENTILES), strict=True):
            rows[rank] = Risks(values[None]).risk
    return {name: {str(rank): row[name] for rank, row in rows.items()} for name in RISKS}


def client_table(selection: Selection) -> pd.DataFrame:
    """Return each client's mean over the runs in each role, with numbers in place of names."""
    sums = selection.sums
    cells = run, seat, role = np.nonzero(sums.records)
    keys = {"draw": _draws(selection)[run], "client": sums.client[run, seat], "role": role}
    groups = pd.DataFrame(keys | {"records": sums.records[cells]}).groupby([*keys])
    table, row = groups.records.agg(runs="size", records="max").reset_index(), groups.ngroup()
    tallies = (sum_by_draw(part[cells], row) for part in (sums.total, sums.weight))
    table["mean_loss"] = sums.link(of_sums(*tallies))
    return table.astype(dict.fromkeys(["draw", "client", "runs", "records"], np.int32))


def _draws(selection: Selection) -> np.ndarray:
    """Return what tells runs' clients apart. Without a pool, each draw has clients of its own."""
    return np.array([0 if selection.facts.pool else run.draw for run in selection.runs], int)


def worst_tenth(selection: Selection) -> WorstTenth | None:
    """Return how bad it gets for one client in ten, in the role that the model is judged in."""
    sums, rank = selection.sums, 90 if selection.sign > 0 else 10
    losses = sums.loss[..., selection.role]
    known = ~np.isnan(losses)
    clients = len(np.unique((_draws(selection)[:, None] << 32 | sums.client)[known]))
    if clients < LEAST_CLIENTS or selection.metric.best in TARGETS:
        return None
    if selection.whole_pool:  # these very clients, so there is nothing to estimate
        means = sums.of_pool(sums.size.shape[1])[:, selection.role]
        loss = Estimate(float(np.nanpercentile(means, rank)))
    else:
        # Over all the runs at once: a percentile within a run of few clients misses the tail.
        by_unit = [losses[selection.unit == unit].ravel() for unit in np.unique(selection.unit)]
        loss = percentile(pd.DataFrame(by_unit).to_numpy(), rank)
        loss = loss if known.sum() >= LEAST_FOR_INTERVAL else Estimate(loss.value)
    if not (selection.is_mean and selection.has_records):
        return WorstTenth(loss, None, clients)
    # A pool's record moves with its losses of all the runs, since they are not independent.
    # Other records are dealt within their run, so that the models still differ as they did.
    groups = [selection.runs] if selection.whole_pool else [[run] for run in selection.runs]
    rng = np.random.default_rng(0)
    dealt = np.concatenate([_dealt_anew(selection, runs, len(groups), rng) for runs in groups])
    return WorstTenth(loss, float(np.percentile(dealt, rank)), clients)


def _dealt_anew(
    selection: Selection, runs: list[Run], groups: int, rng: np.random.Generator
) -> Floats:
    """Return clients' mean losses, had some runs' records been dealt to them at random.

    Clients so made do not differ, so their means spread only because each has few records.
    """
    rows = [(run, selection.roles(run) == selection.role) for run in runs]
    names = np.concatenate([run.table.names[mask] for run, mask in rows])
    losses = np.concatenate([selection.losses(run)[mask] for run, mask in rows])
    if selection.whole_pool:
        records, record = np.unique(names, return_inverse=True)
    else:
        records, record = np.sort(names), np.argsort(np.argsort(losses))  # whatever the rows' order
    _, client, sizes = np.unique(records >> 32, return_inverse=True, return_counts=True)
    total, count = np.bincount(record, losses), np.bincount(record)
    usual = (np.bincount(client, count) / sizes)[client]  # some clients had the role more often
    times = max(min(DEALT // (groups * len(sizes)), MOST_DEALT // (groups * len(records))), 1)
    deals = (rng.permutation(client) for _ in range(times))
    means = [np.bincount(deal, total / usual) / np.bincount(deal, count / usual) for deal in deals]
    return np.concatenate(means)
