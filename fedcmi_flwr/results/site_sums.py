"""The sums that need all of a site's runs at once. A real node makes them from what it has kept.

In a ledger, each array's name starts with its point's number:

- "runs": the numbers of the runs that were summed.
- "METRIC/total", "METRIC/weight" [run, round, site, role, stratum]: `Scores` of the metrics that
  come from predictions.
- "METRIC/value", "METRIC/effective", "METRIC/dof" [site, role], "METRIC/is_count", "METRIC/peak"
  [site] and "METRIC/influence" [site, row, role]: the last round's `ByClient`. The rows are no
  records. They are a root of the influences' sums of products, over every role and point, so that
  differences between any of them get the intervals that the records would give.
- "size" [site]. It and those of `ByClient` are also there for each of `data.groups`, numbered
  through all columns, under "group N/".
- "bins" [site, role, bin, 3]: calibration, for val and unseen.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedcmi_flwr.analysis import calibration
from fedcmi_flwr.analysis.information import Floats
from fedcmi_flwr.analysis.intervals import ratio
from fedcmi_flwr.analysis.metrics import METRICS, probabilities
from fedcmi_flwr.helpers.nesting import prefixed
from fedcmi_flwr.ledger import Facts, Role, Run
from fedcmi_flwr.results.risks import by_client, site_records
from fedcmi_flwr.results.selection import Selection, with_loss

Arrays = dict[str, NDArray[Any]]
ROLES = Role.TRAIN, Role.VAL, Role.UNSEEN


def sum_site(points: Mapping[int, tuple[dict[str, Any], Facts, list[Run]]], least: int) -> Arrays:
    """Return what one site may send, given each point's study, facts and runs with its records."""
    sums: Arrays = {}
    influences: dict[str, dict[str, Floats]] = defaultdict(dict)  # by metric, then by part
    records = 1 + max(
        (run.table.record.max() for *_, runs in points.values() for run in runs), default=0
    )
    for point, (study, facts, runs) in points.items():
        every = Selection(study, facts, facts.training_loss, int(runs[0].rounds[-1]), runs)
        groups = enumerate(every.groups() if facts.design.block else ())
        parts = {f"{point}/group {number}/": part for number, (*_, part) in groups if part.runs}
        for prefix, part in {f"{point}/": every, **parts}.items():
            sums[f"{prefix}runs"] = np.array([run.index for run in runs])
            sums[f"{prefix}size"] = np.array(site_records(part)[1][0])
            for name in [*facts.losses, *_from_predictions(every)]:
                chosen = replace(part, loss=name)
                chosen = replace(chosen, runs=[with_loss(run, chosen) for run in part.runs])
                arrays, influences[name][prefix] = _of_metric(chosen, records, least)
                if part is every and not chosen.is_stored:
                    arrays |= _by_run(chosen, least)
                sums |= prefixed(f"{prefix}{name}/", arrays)
        if facts.scores and facts.classes and (bins := calibration_bins(every, least)) is not None:
            sums[f"{point}/bins"] = bins[0]
    for name, by_part in influences.items():
        columns = np.hstack(list(by_part.values()))
        sums[f"products/{name}"], sums[f"peak/{name}"] = columns.T @ columns, _peak(columns)
        sums[f"parts/{name}"] = np.array(list(by_part))
    return sums


def _from_predictions(selection: Selection) -> list[str]:
    fitting = {name: metric for name, metric in METRICS.items() if selection.task in metric.ranges}
    return [name for name in fitting if selection.facts.scores and not fitting[name].of_squared]


def _of_metric(selection: Selection, records: int, least: int) -> tuple[Arrays, Floats]:
    """Return the site's values of one metric, and the influence [record, role] that stays there."""
    is_sent = [_has_enough(selection, selection.runs, role, least) for role in ROLES]
    rows, influence = site_records(selection)[0], np.zeros((records, len(ROLES)))
    roles = [by_client(selection, role, rows) for role in ROLES]
    influence[rows] = np.column_stack([role.influence for role in roles]) * is_sent
    arrays = {
        name: np.where(is_sent, [getattr(role, name)[0] for role in roles], np.nan)
        for name in ("value", "effective", "dof")
    }
    return arrays | {"is_count": np.array(all(role.is_count for role in roles))}, influence


def _by_run(selection: Selection, least: int) -> Arrays:
    """Return a metric's "total" and "weight", each [run, round, role, stratum].

    Where a run has too few of a class, its draw's or block's sums are spread over its runs, or else
    withheld. Training and held-out records go together, since the one's counts give the other's.
    """
    by_round = [replace(selection, round=round_).sums for round_ in selection.runs[0].rounds]
    tallies = np.stack([[sums.total[:, 0], sums.weight[:, 0]] for sums in by_round], axis=2)
    for unit in np.unique(selection.unit):
        places = np.flatnonzero(selection.unit == unit)
        runs = [selection.runs[place] for place in places]
        for roles in ([Role.TRAIN, Role.VAL], [Role.UNSEEN]):
            if all(_has_enough(selection, [run], role, least) for run in runs for role in roles):
                continue
            is_enough = all(_has_enough(selection, runs, role, least) for role in roles)
            for tally, role in product(tallies, roles):
                counts = np.array([(selection.roles(run) == role).sum() for run in runs])
                shares = is_enough * counts / max(counts.sum(), 1)
                tally[places, :, role] = shares[:, None, None] * tally[places, :, role].sum(axis=0)
    return {"total": tallies[0], "weight": tallies[1]}


def _has_enough(selection: Selection, runs: Sequence[Run], role: Role, least: int) -> bool:
    """Tell whether each class that matters has `least` records in a role of these runs, or none."""
    if not selection.metric.sets_classes_apart:  # the design has seen to the whole role's count
        return True
    rows = [selection.roles(run) == role for run in runs]
    record = np.concatenate([run.table.record[mask] for run, mask in zip(runs, rows, strict=True)])
    every = [selection.predictions(run)[1][mask] for run, mask in zip(runs, rows, strict=True)]
    labels = np.concatenate(every)[np.unique(record, return_index=True)[1]]
    counts = np.bincount(labels) if labels.ndim == 1 else np.r_[labels.sum(0), (1 - labels).sum(0)]
    return bool(((counts == 0) | (counts >= least)).all())


def _peak(columns: Floats) -> Floats:
    """Return the most that one record can be of the norm of a column, or of two's difference."""
    differences = [one - other for one, other in combinations(columns.T, 2)]
    squares = np.array([*columns.T, *differences]) ** 2
    shares = ratio((squares**2).sum(axis=1), squares.sum(axis=1) ** 2) ** 0.25
    return np.array(np.nan_to_num(shares).max())


def join_sites(sites: Sequence[Mapping[str, NDArray[Any]]]) -> Arrays:
    """Return a ledger's arrays, from what `sum_site` gave at each site of the pool."""
    joined: Arrays = {}

    def put(name: str, site: int, values: NDArray[Any], blank: float = 0) -> None:
        joined.setdefault(name, np.full((len(sites), *np.shape(values)), blank * 1.0))[site] = (
            values
        )

    for name in {name for sums in sites for name in sums if name.endswith("/runs")}:
        joined[name] = np.unique(np.concatenate([sums[name] for sums in sites if name in sums]))
    most_rows = max(
        (len(v) for sums in sites for k, v in sums.items() if "products/" in k), default=0
    )
    for site, sums in enumerate(sites):
        for name, values in sums.items():
            (first, _, metric), part = name.partition("/"), name.rpartition("/")[2]
            if first == "products":
                eigenvalues, vectors = np.linalg.eigh(values)
                root = np.zeros((most_rows, len(values)))
                root[: len(values)] = np.sqrt(eigenvalues.clip(0))[:, None] * vectors.T
                parts = sums[f"parts/{metric}"].tolist()
                for prefix, influence in zip(parts, np.hsplit(root, len(parts)), strict=True):
                    put(f"{prefix}{metric}/influence", site, influence)
                    put(f"{prefix}{metric}/peak", site, sums[f"peak/{metric}"])
            elif first.isdigit() and part in ("total", "weight"):
                runs = joined[f"{first}/runs"]
                shape = len(runs), values.shape[1], len(sites), *values.shape[2:]
                rows = np.searchsorted(runs, sums[f"{first}/runs"])
                joined.setdefault(name, np.zeros(shape))[rows, :, site] = values
            elif first.isdigit() and part != "runs":
                put(name, site, values, {"bins": 0, "size": 0, "is_count": 1}.get(part, np.nan))
    return joined


def calibration_bins(selection: Selection, least: int = 0) -> Floats | None:
    """Return `calibration.binned` [site, role, bin, 3], for val and unseen records.

    With two classes the prediction is the probability of the second. With more it is that of the
    likeliest, which is observed where it is right.
    """
    if not selection.has_records:
        return selection.site_sums["bins"] if selection.has_site_sums else None
    if not selection.runs:
        return None
    runs = selection.runs[: selection.facts.design.block or None]
    logits, labels = map(np.concatenate, zip(*map(selection.predictions, runs), strict=True))
    names = np.concatenate([run.table.names for run in runs])
    roles, scores = np.concatenate(list(map(selection.roles, runs))), probabilities(logits, labels)
    p, y = scores[:, 1], labels == 1
    if scores.shape[1] > 2:
        p, y = scores.max(axis=1), scores.argmax(axis=1) == labels
    bins = np.zeros((len(selection.facts.pool or ()), 2, len(calibration.EDGES) + 1, 3))
    for column, role in enumerate(ROLES[1:]):
        scored = pd.DataFrame({"name": names, "p": p, "y": y})[roles == role]
        for site, rows in scored.groupby(scored.name.to_numpy() >> 32):
            repeats = len(rows) / rows.name.nunique()
            bins[site, column] = calibration.binned(rows.p, rows.y, repeats, least)
    return bins
