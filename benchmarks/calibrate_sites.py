"""Coverage of the sites' measures and of their pooling, for a model whose true values are known.

The model's log-odds are normal. At each site the true ones are a line of them, with an intercept
and a slope that vary between sites. For a regression, the size of the errors varies.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator, default_rng
from scipy.special import expit, ndtri

from fedcmi_flwr.analysis.intervals import Estimate
from fedcmi_flwr.analysis.random_effects import SCALES
from fedcmi_flwr.ledger import DesignFacts, Facts, Role, Run, Table
from fedcmi_flwr.results.risks import by_client, random_effects, site_records
from fedcmi_flwr.results.selection import Selection

METRICS = "auc", "observed_over_expected", "calibration_slope", "rmse"
GRID = -1.7 + 1.2 * ndtri((np.arange(400) + 0.5) / 400)  # the log-odds' quantiles
# The spread of the intercept, of the slope and of the errors' size, and the sites' sizes.
POPULATIONS = {
    "alike": ((0.1, 0.05, 0.05), (150, 200, 300, 400, 600) * 2),
    "varied": ((0.4, 0.2, 0.3), (150, 200, 300, 400, 600) * 2),
    "varied, 25 sites": ((0.4, 0.2, 0.3), (100, 150, 200, 400, 1000) * 5),
}


def draw_sites(spread: Sequence[float], count: int, rng: Generator) -> Any:
    """Return each site's intercept, slope and size of errors."""
    shifts = np.array(spread)[:, None] * rng.normal(size=(3, count))
    return shifts[0], 1 + shifts[1], np.exp(shifts[2])


def true_values(intercept: Any, slope: Any, error: Any) -> dict[str, Any]:
    """Return each site's true value of each metric."""
    p = expit(intercept[:, None] + slope[:, None] * GRID)
    wins = (p * ((1 - p).cumsum(axis=1) - (1 - p) / 2)).sum(axis=1)
    auc = wins / (p.sum(axis=1) * (1 - p).sum(axis=1))
    return dict(zip(METRICS, (auc, p.mean(axis=1) / expit(GRID).mean(), slope, error), strict=True))


def measured(sites: Any, sizes: Sequence[int], metric: str, rng: Generator) -> Selection:
    """Return a block in which every site is left out, on new records."""
    client = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    intercept, slope, error = (values[client] for values in sites)
    log_odds = rng.normal(-1.7, 1.2, len(client))
    labels = (rng.random(len(client)) < expit(intercept + slope * log_odds)) * 1
    squared = (error * rng.standard_t(8, len(client))) ** 2 * 6 / 8
    role = np.full(len(client), Role.UNSEEN, np.int8)
    table = Table(np.arange(len(client)), client, role, np.ones(len(client), np.float32), client)
    scores = np.column_stack([0 * log_odds, log_odds])[None]
    arrays = {"losses": {"squared": squared[None]}, "scores": scores, "labels": labels}
    facts = Facts(
        "",
        {"squared": [0.0, None]},
        "squared",
        "pool",
        DesignFacts(supersample=False, block=2),
        pool=list(map(str, range(len(sizes)))),
        events=np.bincount(client, labels).astype(int).tolist(),
        classes=None if metric == "rmse" else ["no", "yes"],
    )
    runs = [Run(index, 0, table, np.array([1]), **arrays) for index in range(2)]
    return Selection({}, facts, metric, 1, runs)


def trials_of(population: str, trials: int) -> Iterator[tuple[str, list[dict[str, Estimate]]]]:
    """Yield an interval's name, and in each trial its estimates less their true values."""
    (spread, sizes), rng = POPULATIONS[population], default_rng(0)
    wider = true_values(*draw_sites(spread, 20_000, rng))
    results: dict[str, list[dict[str, Estimate]]] = {"site": [], "mean": [], "new": []}
    for trial in range(trials):
        sites = draw_sites(spread, len(sizes), rng)
        for rows in results.values():
            rows.append({})
        for metric, truth in true_values(*sites).items():
            study = measured(sites, sizes, metric, rng)
            each = by_client(study, Role.UNSEEN, site_records(study)[0])
            for site, (low, high) in enumerate(np.transpose(each.interval(study.ends))[:5]):
                results["site"][-1][f"{metric} {sizes[site]}"] = _less(low, high, truth[site])
            results["mean"][-1][metric] = results["new"][-1][metric] = Estimate()
            if pooled := random_effects(study):
                forth, _, back = SCALES[pooled.scale]
                mean, new = back(forth(wider[metric]).mean()), wider[metric][trial]
                results["mean"][-1][metric] = _less(pooled.mean.low, pooled.mean.high, mean)
                results["new"][-1][metric] = _less(pooled.new_site.low, pooled.new_site.high, new)
    names = "one site's measures", "random-effects mean", "a new site's true value"
    yield from zip(names, results.values(), strict=True)


def _less(low: Any, high: Any, truth: float) -> Estimate:
    return Estimate(0.0, None, low - truth, high - truth)
