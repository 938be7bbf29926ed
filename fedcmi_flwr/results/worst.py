"""How bad it gets for the worst tenth of the clients."""

import numpy as np

from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, percentile
from fedcmi_flwr.analysis.tail import dealt_anew
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import WorstTenth
from fedcmi_flwr.results.risks import ClientMeans
from fedcmi_flwr.results.selection import Selection, record_names

RANK, LEAST_CLIENTS = 90, 10
LEAST_FOR_INTERVAL = 40  # measurements: with 16, the interval held in only four trials of five
# Records are dealt anew until they have made enough clients for a percentile, or cost too much.
DEALT, MOST_DEALT = 2000, 10**6


def worst_tenth(selection: Selection, means: ClientMeans) -> WorstTenth | None:
    """Among the unseen clients or, where each trains alone, on their held-out records."""
    if not selection.runs or selection.best == "zero":
        return None
    role, pool = Role.VAL if selection.facts.alone else Role.UNSEEN, selection.facts.pool
    rank = 100 - RANK if selection.best == "highest" else RANK
    losses = means.loss[..., role]
    known = ~np.isnan(losses)
    # Without a pool, each draw has clients of its own.
    draw = np.array([0 if pool else run.draw for run in selection.runs])
    clients = len(np.unique((draw[:, None] << 32 | means.client)[known]))
    if clients < LEAST_CLIENTS:
        return None
    if selection.whole_pool:  # these very clients, so there is nothing to estimate
        loss = Estimate(float(np.nanpercentile(means.of_pool(len(pool or ()))[:, role], rank)))
    else:
        # Over all the runs at once: a percentile within a run of few clients misses the tail.
        loss = percentile(_by_unit(losses, selection), rank)
        loss = loss if known.sum() >= LEAST_FOR_INTERVAL else Estimate(loss.value)
    by_chance = None
    if selection.is_mean:
        deal = _deal_pool if selection.whole_pool else _deal_runs
        by_chance = float(np.percentile(deal(selection, role, np.random.default_rng(0)), rank))
    return WorstTenth(loss, by_chance, clients)


def _by_unit(losses: Floats, selection: Selection) -> Floats:
    """From a row for each run to one for each independent unit, filled up with NaN."""
    units = selection.unit
    rows = [losses[units == unit].ravel() for unit in np.unique(units)]
    table = np.full((len(rows), max(map(len, rows))), np.nan)
    for row, values in zip(table, rows, strict=True):
        row[: len(values)] = values
    return table


def _deal_runs(selection: Selection, role: Role, rng: np.random.Generator) -> Floats:
    """Within each run, so that the models still differ as they did."""
    dealt = []
    for run in selection.runs:
        rows = selection.roles(run) == role
        losses = np.sort(selection.losses(run)[rows]).astype(float)  # whatever the rows' order
        _, sizes = np.unique(run.table.client[rows], return_counts=True)
        times = _times(len(sizes) * len(selection.runs), len(losses) * len(selection.runs))
        dealt += [dealt_anew(losses, np.ones_like(losses), sizes, rng) for _ in range(times)]
    return np.concatenate(dealt)


def _deal_pool(selection: Selection, role: Role, rng: np.random.Generator) -> Floats:
    """Each record moves with its losses of all the runs, since they are not independent."""
    rows = [(run, selection.roles(run) == role) for run in selection.runs]
    names = np.concatenate([record_names(run)[mask] for run, mask in rows])
    losses = np.concatenate([selection.losses(run)[mask] for run, mask in rows])
    records, record = np.unique(names, return_inverse=True)
    total, count = np.bincount(record, losses), np.bincount(record)
    _, client, sizes = np.unique(records >> 32, return_inverse=True, return_counts=True)
    usual = (np.bincount(client, count) / sizes)[client]  # some clients had the role more often
    weighed = total / usual, count / usual
    times = _times(len(sizes), len(records))
    return np.concatenate([dealt_anew(*weighed, sizes, rng) for _ in range(times)])


def _times(clients: int, records: int) -> int:
    return max(min(DEALT // clients, MOST_DEALT // records), 1)
