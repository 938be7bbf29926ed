"""A pool's clients one by one: left out, federated, pooled and alone, paired by record."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import beyond
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import Estimate, of_difference
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.results.comparisons import changes, pairing, selection_of
from fedcmi_flwr.results.objects import Analysis, PointResult, heading
from fedcmi_flwr.results.records import all_records, by_client
from fedcmi_flwr.results.risks import loss_ends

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
    change_here: dict[str, Estimate]  # the same as a mean over records, for these sites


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
    selection, pool = selection_of(point, ledger), point._pool or []
    records, ends = all_records(selection), loss_ends(selection)
    sizes = np.bincount(records >> 32, minlength=len(pool))
    measures = {point._way: by_client(selection, Role.VAL, records)}
    if not selection.facts.alone:
        measures["left_out"] = by_client(selection, Role.UNSEEN, records)
    mean_change, change_here = {}, {}
    for way, twin in sorted(twins.items()):
        runs, federated = _shared_runs(point, twin), measures["federated"]
        measures[way] = by_client(selection_of(twin, ledger, runs), Role.VAL, records)
        if len(runs) < point.runs:
            federated = by_client(selection_of(point, ledger, runs), Role.VAL, records)
        measures[f"federated_less_{way}"] = difference = federated - measures[way]
        mean_change[way] = beyond.mean(difference.value, of_difference(ends))
        change_here[way] = difference.overall(sizes.astype(float), of_difference(ends))

    columns: dict[str, Floats] = {}
    for name, measured in measures.items():
        low, high = measured.interval(of_difference(ends) if measured.paired else ends)
        columns |= {name: measured.value, f"{name}_low": low, f"{name}_high": high}
    ranked_by = "left_out" if "left_out" in measures else point._way
    value, enough = measures[ranked_by].value, measures[ranked_by].effective > LEAST_TO_RANK - 1e-6
    worse = pd.Series(np.abs(value) if selection.best == "zero" else selection.sign * value)
    rank = worse.round(12).where(enough).rank(method="min", ascending=False)
    table = pd.DataFrame(
        {
            "site": pool,
            "records": sizes,
            "rank": rank.astype("Int64"),
            "too_small": ~enough & ~np.isnan(value),
            "trivial": np.nan if point._trivial is None else point._trivial,
        }
    ).join(pd.DataFrame(columns).reindex(columns=COLUMNS))
    table = table[table.records > 0]  # a supersample may never have drawn a client
    # Sites without a rank go by size, since an order by value would be a ranking all the same.
    table = table.sort_values(["rank", "records"], ascending=[True, False], ignore_index=True)
    return Sites(point, twins, ranked_by, table, mean_change, change_here)
