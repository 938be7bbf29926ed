"""Coverage of the intervals beyond a pool, and of each site's own. See `docs/calibration.md`.

A trial draws a new pool from a population, fits a least-squares classifier in every run that the
product's sampler lays out, and hands the losses to the code behind `fedcmi analyze`.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from benchmarks.populations import Simulated
from fedcmi_flwr.ledger import Role
from fedcmi_flwr.results.beyond import beyond_pool
from fedcmi_flwr.results.risks import ClientMeans, risks_of
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.results.sites import by_client, record_names

FEATURES = 5
Random = np.random.Generator
# Given the clients' count: each one's label noise, and how far its rule is from the common one.
Population = Callable[[Random, int], tuple[NDArray, NDArray]]
# The form of the intervals was chosen on these.
TUNING: dict[str, Population] = {
    "normal": lambda rng, count: (rng.normal(1, 0.2, count).clip(0), np.full(count, 0.3)),
    "lognormal noise": lambda rng, count: (rng.lognormal(-1.2, 1, count), np.full(count, 0.1)),
    "exponential drift": lambda rng, count: (np.full(count, 0.3), rng.exponential(0.4, count)),
}
MEASURED: dict[str, Population] = {
    "uniform": lambda rng, count: (rng.uniform(0.3, 1.5, count), rng.uniform(0, 0.6, count)),
    "gamma noise": lambda rng, count: (rng.gamma(0.7, 0.7, count), np.full(count, 0.15)),
    "Pareto drift": lambda rng, count: (np.full(count, 0.4), 0.5 * rng.pareto(2.5, count)),
    "odd tenth": lambda rng, count: (np.full(count, 0.5), 0.2 + 1.3 * (rng.random(count) < 0.1)),
}
DESIGNS = ("crossval", "split", "mirror")
QUANTITIES = {"unseen": (0, 0, 1), "participation": (0, -1, 1), "out_of_sample": (-1, 1, 0)}


def layout(design: str, sizes: list[int]) -> Selection:
    """A default study's runs, whose losses are yet to come."""
    pool = Simulated(
        lambda rng, owner: lambda trained: trained, len(sizes) // 2, 10, sizes=(*sizes,)
    )
    return pool.runs(
        design, (5 * len(sizes) if len(sizes) <= 10 else 25) if design == "crossval" else 16
    )


def sizes_of(clients: int, *, even: bool) -> list[int]:
    """Uneven sizes go from 20 to 500, and most are small."""
    return (
        [60] * clients if even else [round(20 * 25 ** (x**2)) for x in np.linspace(0, 1, clients)]
    )


def records(
    population: Population, sizes: list[int], rng: Random, common: Random
) -> tuple[NDArray, NDArray]:
    """Features and labels, client after client. `common` decides who the clients are."""
    noise, drift = population(common, len(sizes))
    rule = (
        1 + drift[:, None] * FEATURES**0.5 * common.normal(size=(len(sizes), FEATURES))
    ) / FEATURES**0.5
    owner = np.repeat(range(len(sizes)), sizes)
    x = rng.normal(size=(len(owner), FEATURES))
    return x, (x * rule[owner]).sum(axis=1) + noise[owner] * rng.normal(size=len(owner)) > 0


def fitted(study: Selection, x: NDArray, y: NDArray, other: tuple | None = None) -> Selection:
    """The study with its losses on these records. It trains on them, or on the `other` x and y."""
    runs, (features, targets) = [], other or (x, y)
    for run in study.runs:
        own, labels = x[run.table.record], y[run.table.record]
        rows = run.table.record[run.table.role == Role.TRAIN]
        seen = features[rows]
        score = own @ np.linalg.solve(seen.T @ seen, seen.T @ (targets[rows] - 0.5))
        scores = np.stack([-score, score], axis=1)[None] if study.metric else None
        losses = {"loss": ((score > 0) != labels)[None]}
        runs.append(replace(run, losses=losses, scores=scores, labels=labels.astype(int)))
    return replace(study, runs=runs)


def trials(population: Population, design: str, sizes: list[int], count: int) -> Iterator[tuple]:
    """Each trial's results beyond the pool, and its clients' means."""
    study, rng = layout(design, sizes), np.random.default_rng([*design.encode(), *sizes])
    for _ in range(count):
        trial = fitted(study, *records(population, sizes, rng, rng))
        means = ClientMeans.of(trial)
        clients = means.of_pool(len(sizes))
        yield beyond_pool(trial, clients, risks_of(trial, means, weighted=False).risk), clients


def score_beyond(
    population: Population, design: str, sizes: list[int], count: int
) -> dict[str, float]:
    """Coverage, ours and Student's. The truth is the mean of all the trials' clients, and a new
    client is any client of another trial."""
    results, clients = zip(*trials(population, design, sizes, count), strict=True)
    row, clients = {}, np.array(clients)
    for name, signs in QUANTITIES.items():
        values = np.where(signs, clients * signs, 0).sum(axis=-1)
        true, found = np.nanmean(values), [(own.risk | own.gap)[name] for own in results]
        row[name] = np.mean([own.low <= true <= own.high for own in found])
        plain = stats.ttest_1samp(values, true, axis=1, nan_policy="omit")
        row[f"{name}, t"] = (plain.pvalue > 0.05).mean()
        if name == "unseen":
            ends, new = plain.confidence_interval(), values[np.isfinite(values)]
            width = np.mean([own.high - own.low for own in found]) / np.mean(ends.high - ends.low)
            inside = [(own.new_client.low <= new) & (new <= own.new_client.high) for own in results]
            row |= {"width": width, "skew": stats.skew(new), "new client": np.mean(inside)}
    return row


def score_sites(loss: str, count: int) -> pd.DataFrame:
    """Coverage of each site's interval in one block, of the mean over the trials.

    The sites stay, and their records are new in each trial. `left out` keeps the first trial's
    models, and the other columns train again. The last site's first class is rare.
    """
    sizes, rng = [10, 30, 300, 120], np.random.default_rng(0)
    study = layout("crossval", sizes)
    study = replace(study, loss=loss, facts=replace(study.facts, classes=["0", "1"]))
    names, found, first = np.unique(record_names(study.runs[0])), defaultdict(list), None
    for _ in range(count):
        x, y = records(MEASURED["uniform"], sizes, rng, np.random.default_rng(0))
        y[-sizes[-1] :] |= rng.random(sizes[-1]) < 0.87
        trial, rival, first = fitted(study, x, y), fitted(study, x[:, :3], y), first or (x, y)
        federated = by_client(trial, Role.VAL, names)
        columns = {
            "left out": by_client(fitted(study, x, y, first), Role.UNSEEN, names),
            "left out, trained again": by_client(trial, Role.UNSEEN, names),
            "federated": federated,
            "difference": federated - by_client(rival, Role.VAL, names),
        }
        for name, own in columns.items():
            found[name].append([own.value, *own.interval((0, 1))])
    table = {}
    for name, rows in found.items():
        value, low, high = np.transpose(rows, (1, 0, 2))
        true = np.nanmean(value, axis=0)
        table[name] = ((low <= true) & (true <= high)).sum(axis=0) / np.isfinite(low).sum(axis=0)
    return pd.DataFrame(table, index=pd.Index(sizes, name="records"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--tuning", action="store_true", help="the populations that were tuned on")
    parser.add_argument("--more", action="store_true", help="add larger pools, and an even one")
    options = parser.parse_args()
    cases = [("crossval", 4, False), ("crossval", 30, False), *((d, 10, False) for d in DESIGNS)]
    if options.more:
        cases += [("crossval", 100, False), ("crossval", 10, True)]
        cases += [(design, 30, False) for design in DESIGNS[1:]]
    rows = {
        (design, clients, "even" if even else "uneven", name): score_beyond(
            population, design, sizes_of(clients, even=even), options.trials
        )
        for design, clients, even in cases
        for name, population in (TUNING if options.tuning else MEASURED).items()
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3f}".format), flush=True)
    sites = {loss: score_sites(loss, options.trials) for loss in ("loss", "auc")}
    print(pd.concat(sites).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
