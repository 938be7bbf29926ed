"""A pool's clients one by one: left out, federated, pooled and alone, paired by record."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedcmi_flwr.analysis import beyond
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import of_difference
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.ledger import Ledger, Role
from fedcmi_flwr.results.comparisons import changes, pairing, selection_of, shared_runs
from fedcmi_flwr.results.objects import Analysis, PointResult, Sites, Validation
from fedcmi_flwr.results.risks import by_client, can_be_judged, site_records

MEASURES = (
    "left_out",
    "federated",
    "alone",
    "pooled",
    "federated_less_alone",
    "federated_less_pooled",
)
COLUMNS = [name + end for name in MEASURES for end in ("", "_low", "_high")]


def site_table(analysis: Analysis) -> pd.DataFrame:
    """Return a row for each client of a pool, with its values and their 95% intervals.

    It reads the analysis's ledger again.
    """
    tables = [named_sites(pool, analysis.validation) for pool in sites(analysis)]
    if not tables:
        raise InputError(
            "a table of sites needs a ledger with a pool of clients, and finished runs"
        )
    return pd.concat(tables, ignore_index=True)


def named_sites(pool: Sites, validation: Validation | None = None) -> pd.DataFrame:
    """Return the table of sites, with the point that it belongs to and any left-out measures."""
    cells = pool.point.heading() | {"loss": pool.point.loss}
    table = pd.DataFrame(cells, index=pool.table.index).join(pool.table)
    for name, measured in validation.tables.items() if validation else ():
        columns = {f"left_out{end}": name + end for end in ("", "_low", "_high")}
        table = table.join(
            measured.table.set_index("site")[[*columns]].rename(columns=columns), on="site"
        )
    return table


def sites(analysis: Analysis) -> Iterator[Sites]:
    """Yield the sites of each point with a pool, one at a time since each names the whole pool."""
    if analysis.leading_sites:
        yield analysis.leading_sites
    elif analysis.ledger:
        ledger = Ledger(analysis.ledger)
        for point, baselines in _with_baselines(analysis, ledger):
            yield _sites(ledger, point, baselines)


def leading_sites(analysis: Analysis) -> Sites | None:
    """Return the sites of a study that is about one federation's sites, and else None."""
    if not analysis.ledger:
        return None
    ledger = Ledger(analysis.ledger)
    for point, baselines in _with_baselines(analysis, ledger):
        is_all = len(analysis.points) == 1 + len(baselines)
        is_of_sites = point.reported.is_of_blocks or "alone" in baselines
        if is_all and is_of_sites and point.training != "alone" and not point.audit:
            return _sites(ledger, point, baselines)
    return None


def _with_baselines(
    analysis: Analysis, ledger: Ledger
) -> Iterator[tuple[PointResult, dict[str, PointResult]]]:
    """Yield each federated point of a pool with its nearest baselines, then those left over."""
    points = [point for point in analysis.points if point.pool_size and point.runs]
    alike = {point.point: pairing(ledger.manifest.points[point.point], point) for point in points}
    others, taken = [point for point in points if point.training != "federated"], set()
    for point in points:
        if point.training == "federated":
            near = [
                other
                for other in others
                if alike[other.point] == alike[point.point] and shared_runs(point, other)
            ]
            near.sort(key=lambda other: (-len(changes(other, point)), -other.point))
            baselines = {other.training: other for other in near}  # the nearest comes last
            taken |= {other.point for other in baselines.values()}
            yield point, baselines
    yield from ((other, {}) for other in others if other.point not in taken)


def _sites(ledger: Ledger, point: PointResult, baselines: dict[str, PointResult]) -> Sites:
    selection, pool = selection_of(point, ledger), point.details.pool or []
    (records, sizes), ends = site_records(selection), selection.ends
    measures = {point.training: by_client(selection, Role.VAL, records)}
    if selection.role == Role.UNSEEN:
        measures["left_out"] = by_client(selection, Role.UNSEEN, records)
    mean_change, change_here = {}, {}
    for training, baseline in sorted(baselines.items()):
        runs, federated = shared_runs(point, baseline), measures["federated"]
        measures[training] = by_client(selection_of(baseline, ledger, runs), Role.VAL, records)
        if len(runs) < point.runs:
            federated = by_client(selection_of(point, ledger, runs), Role.VAL, records)
        measures[f"federated_less_{training}"] = difference = federated - measures[training]
        mean_change[training] = beyond.mean(difference.value, of_difference(ends))
        change_here[training] = difference.overall(sizes.astype(float), of_difference(ends))

    columns: dict[str, Floats] = {}
    for name, measured in measures.items():
        low, high = measured.interval(of_difference(ends) if measured.paired else ends)
        columns |= {name: measured.value, f"{name}_low": low, f"{name}_high": high}
    ranked_by = "left_out" if "left_out" in measures else point.training
    value, enough = measures[ranked_by].value, can_be_judged(selection, measures[ranked_by])
    worse = pd.Series(
        selection.sign * value if point.target is None else np.abs(value - point.target)
    )
    rank = worse.round(12).where(enough).rank(method="min", ascending=False)
    trivial = point.details.trivial_by_client
    table = pd.DataFrame(
        {
            "site": pool,
            "records": sizes,
            "events": pd.array(selection.facts.events or [None] * len(pool), "Int64"),
            "rank": rank.astype("Int64"),
            "too_small": ~enough & ~np.isnan(value),
            "trivial": np.nan if trivial is None else trivial,
        }
    ).join(pd.DataFrame(columns).reindex(columns=COLUMNS))
    table = table[table.records > 0]  # a supersample may never have drawn a client
    # Sites without a rank go by size, since an order by value would be a ranking all the same.
    table = table.sort_values(["rank", "records"], ascending=[True, False], ignore_index=True)
    return Sites(point, baselines, ranked_by, table, mean_change, change_here)
