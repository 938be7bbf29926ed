"""Results client by client."""

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis.gaps import RISKS
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import mean
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.objects import Estimates
from fedcmi_flwr.results.selection import Selection

PERCENTILES = (5, 25, 50, 75, 95)  # those of Yuan et al.


def client_means(selection: Selection) -> pd.DataFrame:
    """The mean loss of each client in each role of each run. `run` is a position in the runs."""
    blocks = [np.empty((0, 6))]
    for position, run in enumerate(selection.runs):
        key = run.table.client.astype(np.int64) * len(Role) + run.table.role
        records, total = np.bincount(key), np.bincount(key, selection.losses(run))
        held = np.flatnonzero(records)
        client, role = np.divmod(held, len(Role))
        columns = position, run.draw, client, role, records[held], total[held] / records[held]
        blocks.append(np.column_stack(np.broadcast_arrays(*columns)))
    whole = ["run", "draw", "client", "role", "records"]
    means = pd.DataFrame(np.concatenate(blocks), columns=[*whole, "loss"])
    return means[means.role != Role.SPARE].astype(dict.fromkeys(whole, int))


def unweighted_risks(means: pd.DataFrame) -> Floats:
    """Every run's three risks [R, 3], with each client counting once."""
    return means.groupby(["run", "role"]).loss.mean().to_numpy().reshape(-1, len(RISKS))


def percentiles(means: pd.DataFrame, selection: Selection) -> dict[str, Estimates]:
    """Percentiles across a run's clients, averaged over runs.

    Taking them within a run gives each client one set of records, so the roles' spreads compare.
    """
    found = {}
    for role, name in enumerate(RISKS):
        by_run = means[means.role == role].groupby("run").loss
        found[name] = {str(p): mean(by_run.quantile(p / 100), selection.unit) for p in PERCENTILES}
    return found


def client_table(means: pd.DataFrame, pool: list[str] | None) -> pd.DataFrame:
    """Average over runs. Without a pool every draw has clients of its own."""
    keys = ["client", "role"] if pool else ["draw", "client", "role"]
    table = means.groupby(keys, as_index=False).agg(
        runs=("loss", "size"), records=("records", "max"), mean_loss=("loss", "mean")
    )
    if pool:
        names = [pool[client] for client in table.client]
    else:
        names = [f"draw {d} seat {s}" for d, s in zip(table.pop("draw"), table.client, strict=True)]
    return table.assign(client=names, role=[RISKS[role] for role in table.role])
