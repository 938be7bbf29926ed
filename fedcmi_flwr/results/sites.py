"""A pool's clients one by one: left out, federated, pooled and alone, paired by record."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.analysis import beyond
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.metrics import Terms
from fedcmi_flwr.analysis.records import ByClient
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.results.comparisons import changes, pairing, selection_of
from fedcmi_flwr.results.objects import Analysis, PointResult, heading
from fedcmi_flwr.results.selection import Selection, record_names

LEAST_TO_RANK = 20  # effective records: for AUC, about those of the rarer class
TWINS = ("alone", "pooled")
WAYS = ("left_out", "federated", *TWINS)
MEASURES = (*WAYS, *(f"federated_less_{twin}" for twin in TWINS))
COLUMNS = [name + end for name in MEASURES for end in ("", "_low", "_high")]


@dataclass(frozen=True)
class Sites:
    """One point's sites, with the twins that train alone or pooled."""

    point: PointResult
    twins: dict[str, PointResult]
    ranked_by: str  # one of `WAYS`
    table: pd.DataFrame  # the worst site first, and those without a rank last
    mean_change: dict[str, Estimate]  # federated less each twin, beyond the pool


def site_table(analysis: Analysis) -> pd.DataFrame:
    """One row for each client of a pool, with its values and their 95% intervals.

    It reads the analysis's ledger again. `docs/sites.md` explains the columns.
    """
    tables = [named_sites(found) for found in sites(analysis)]
    if not tables:
        raise InputError(
            "a table of sites needs a ledger with a pool of clients, and finished runs"
        )
    return pd.concat(tables, ignore_index=True)


def named_sites(found: Sites) -> pd.DataFrame:
    cells = heading(found.point) | {"loss": found.point.loss}
    return pd.DataFrame(cells, index=found.table.index).join(found.table)


def families(analysis: Analysis) -> list[tuple[PointResult, dict[str, PointResult]]]:
    """Each federated point of a pool with its nearest twins, then any twin that is left over."""
    points = [point for point in analysis.points if point._pool and point.runs]
    if not (points and analysis.ledger):
        return []
    entries = Ledger(analysis.ledger).manifest.points
    alike = {point.point: pairing(entries[point.point], point) for point in points}
    twins, found = [point for point in points if point._way != "federated"], []
    for point in points:
        if point._way == "federated":
            near = [
                twin
                for twin in twins
                if alike[twin.point] == alike[point.point] and _shared_runs(point, twin)
            ]
            near.sort(key=lambda twin: (-len(changes(twin, point)), -twin.point))
            found.append((point, {twin._way: twin for twin in near}))  # the nearest comes last
    taken = {twin.point for _, own in found for twin in own.values()}
    return found + [(twin, {}) for twin in twins if twin.point not in taken]


def sites(analysis: Analysis) -> Iterator[Sites]:
    """One at a time, since each names a whole pool."""
    for point, twins in families(analysis):
        assert analysis.ledger
        yield _sites(Ledger(analysis.ledger), point, twins)


def _shared_runs(point: PointResult, other: PointResult) -> set[int]:
    return set(point._run_risks.index) & set(other._run_risks.index)


def _sites(ledger: Ledger, point: PointResult, twins: dict[str, PointResult]) -> Sites:
    own, pool = selection_of(point, ledger), point._pool or []
    every = own.runs[:1] if own.whole_pool and not own.facts.alone else own.runs
    records = np.unique(np.concatenate([record_names(run) for run in every]))
    found = {point._way: by_client(own, Role.VAL, records)}
    if not own.facts.alone:
        found["left_out"] = by_client(own, Role.UNSEEN, records)
    mean_change = {}
    for way, twin in sorted(twins.items()):
        runs, federated = _shared_runs(point, twin), found["federated"]
        found[way] = by_client(selection_of(twin, ledger, runs), Role.VAL, records)
        if len(runs) < point.runs:
            federated = by_client(selection_of(point, ledger, runs), Role.VAL, records)
        found[f"federated_less_{way}"] = difference = federated - found[way]
        mean_change[way] = beyond.mean(difference.value)

    columns: dict[str, Floats] = {}
    for name, measured in found.items():
        low, high = measured.interval(own.ends)
        columns |= {name: measured.value, f"{name}_low": low, f"{name}_high": high}
    ranked_by = "left_out" if "left_out" in found else point._way
    value, enough = found[ranked_by].value, found[ranked_by].effective > LEAST_TO_RANK - 1e-6
    worse = pd.Series(np.abs(value) if own.best == "zero" else own.sign * value).round(12)
    table = pd.DataFrame(
        {
            "site": pool,
            "records": np.bincount(records >> 32, minlength=len(pool)),
            "rank": worse.where(enough).rank(method="min", ascending=False).astype("Int64"),
            "too_small": ~enough & ~np.isnan(value),
            "trivial": np.nan if point._trivial is None else point._trivial,
        }
    ).join(pd.DataFrame(columns).reindex(columns=COLUMNS))
    table = table[table.records > 0]  # a supersample may never have drawn a client
    # Sites without a rank go by size, since an order by value would be a ranking all the same.
    table = table.sort_values(["rank", "records"], ascending=[True, False], ignore_index=True)
    return Sites(point, twins, ranked_by, table, mean_change)


def by_client(selection: Selection, role: Role, records: NDArray[np.int64]) -> ByClient:
    """The metric of each client of the pool in a role. `records` are the sorted `record_names`."""

    def runs() -> Iterator[tuple[NDArray[np.int64], Terms]]:
        for run in selection.runs:
            if (rows := selection.roles(run) == role).any():
                yield np.searchsorted(records, record_names(run)[rows]), selection.terms(run, rows)

    return ByClient.of(runs, records >> 32, len(selection.facts.pool or ()))
