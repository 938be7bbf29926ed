"""Measure how often each interval holds the truth, and exit 1 if one misses the rule.

The rule is 90% on every population and 93% on most. Each trial goes through the code behind
`fedcmi analyze`. `docs/validation.md` has the method and the figures.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.random import Generator, default_rng
from threadpoolctl import threadpool_limits

from benchmarks import calibrate_audit, calibrate_sites, populations
from benchmarks.populations import Endless, Pool, Shape, Sites
from fedcmi_flwr.analysis.attack import attack
from fedcmi_flwr.analysis.beyond import WiderRisks
from fedcmi_flwr.analysis.gaps import Risks, losses_by_role
from fedcmi_flwr.analysis.intervals import Estimate, best_of
from fedcmi_flwr.analysis.pooled import pooled
from fedcmi_flwr.analysis.records import ByClient
from fedcmi_flwr.analysis.stopping import FIRST_INTERIM, first_count, next_count
from fedcmi_flwr.ledger import DesignFacts, Role
from fedcmi_flwr.results.clients import percentiles, worst_tenth
from fedcmi_flwr.results.comparisons import paired_risks
from fedcmi_flwr.results.risks import beyond_pool, by_client, risks_of, site_records, site_risks
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.results.stopping import half_width_of

EVERYWHERE, MOSTLY = 0.90, 0.93
TRIALS, COSTLY_TRIALS = 400, 200
RUNS, RUNS_TO_RESAMPLE = 16, 800
FOUR_SITES = (10, 30, 120, 300)
UNEVEN_SITES = (20, 21, 23, 29, 38, 54, 84, 140, 254, 500)
# The sizes at which the real pools' clients are sampled, as a wider population.
REAL_SITES = {"patients": 100, "schools": 30, "writers": 40, "documents": 20}

Estimates = Mapping[str, Estimate]
Case = tuple[str, pd.DataFrame]  # an interval's name, and its coverage on one population


def coverage(trials: Sequence[Estimates], truth: Estimates | None = None) -> pd.DataFrame:
    """Return for each quantity how many trials showed an interval, and the share that held.

    Without a `truth`, the mean of the trials' values is taken for it.
    """
    rows = {}
    for name in trials[0]:
        value, _, low, high = np.array([[*vars(trial[name]).values()] for trial in trials], float).T
        if shown := np.isfinite(low).sum():
            true = truth[name].value if truth else np.nanmean(value)
            held = ((low - 1e-9 <= true) & (true <= high + 1e-9)).sum()
            rows[name] = {"trials": shown, "coverage": held / shown}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")


def resample(every: Selection, runs: int, seed: int | Sequence[int]) -> Selection:
    """Return a study of that many runs, in independent groups drawn from all of them."""
    design, table = every.facts.design, every.runs[0].table
    size = group = sum(run.draw == 0 for run in every.runs) if design.unit == "draw" else 1
    if not design.supersample and not design.block:  # a cycle of the rotation stays together
        unseen = np.unique(table.client[table.role >= 2])
        group = math.ceil(len(np.unique(table.client)) / len(unseen))
    # Blocks are too few to draw with replacement: two that are the same would show no spread.
    groups = len(every.runs) // group
    starts = group * default_rng(seed).choice(groups, -(-runs // group), replace=not design.block)
    rows = (starts[:, None] + np.arange(group)).ravel()[:runs]
    chosen = [replace(every.runs[row], index=i, draw=i // size) for i, row in enumerate(rows)]
    return replace(every, runs=chosen)


def resampled(
    measure: Callable[..., Estimates], *every: Selection, runs: int = RUNS, trials: int = TRIALS
) -> pd.DataFrame:
    """Return the coverage in studies drawn from many runs, whose own result is the truth."""
    results = [measure(*(resample(each, runs, seed) for each in every)) for seed in range(trials)]
    return coverage(results, measure(*every))


def as_fresh(mirrored: Selection) -> Selection:
    """Return the first run of each mirrored pair, which is a fresh one."""
    facts = replace(mirrored.facts, design=DesignFacts())
    return replace(mirrored, facts=facts, runs=mirrored.runs[::2])


def gaps(study: Selection) -> Estimates:
    return _named(risks_of(study))


def paired(new: Selection, old: Selection) -> Estimates:
    return _named(paired_risks(new, old))


def _named(risks: Risks) -> Estimates:
    return risks.risk | risks.gap


def bounds(study: Selection) -> Estimates:
    sample, ends = study.supersample(), None if study.why_unbounded else study.ends
    units = (
        study.unit if len(study.runs) <= RUNS else 0 * study.unit
    )  # the truth needs no jackknife
    cmi = pooled(losses_by_role(sample.loss, sample.V, sample.U), units, ends)
    return cmi.gap_bound | _flat(cmi.terms)


def spread(study: Selection) -> Estimates:
    worst, ranks = worst_tenth(study), percentiles(study, risks_of(study))
    return _flat(ranks) | {"worst tenth": worst.loss if worst else Estimate()}


def _flat(groups: Mapping[str, Estimates]) -> Estimates:
    return {f"{group} {name}": groups[group][name] for group in groups for name in groups[group]}


def bound_coverage(every: Selection, *, has_no_gap: bool, trials: int) -> pd.DataFrame:
    results = [bounds(resample(every, RUNS, seed)) for seed in range(trials)]
    truth = bounds(every)
    if has_no_gap:  # where even many runs find some information
        truth = {name: truth[name] if "diff_sq" in name else Estimate(0) for name in truth}
    return coverage(results, truth)


def best_coverage(every: Selection, trials: int) -> pd.DataFrame:
    """The settings are equally good, with independent noise, which flatters the best most."""
    risks = [risks_of(resample(every, RUNS, seed)).risk["unseen"] for seed in range(5 * trials)]

    def best(sweep: Sequence[int]) -> Estimate:
        least = min((risks[setting] for setting in sweep), key=lambda risk: risk.value)
        return best_of(least, settings=len(sweep), dof=RUNS - 1)

    sweeps = default_rng(0).integers(len(risks), size=(trials, 20))
    results = [{"of 8": best(sweep[:8]), "of 20": best(sweep)} for sweep in sweeps]
    return coverage(results, dict.fromkeys(results[0], gaps(every)["unseen"]))


def stopping_coverage(every: Selection, trials: int, most: int = 96) -> pd.DataFrame:
    """The margin is what 32 fresh runs usually reach."""
    margin = np.median([half_width_of(risks_of(resample(every, 32, seed))) for seed in range(20)])

    def stopped(study: Selection) -> Estimates:
        risks = cache(lambda draws: risks_of(replace(study, runs=study.runs[:draws])))
        draws, wanted = 0, first_count(FIRST_INTERIM, most)
        while wanted > draws:
            draws = wanted
            wanted = next_count(
                draws, FIRST_INTERIM, most, lambda n: half_width_of(risks(n)) <= margin
            )
        return risks(draws).gap

    return coverage([stopped(resample(every, most, seed)) for seed in range(trials)], gaps(every))


def of_draws(name: str, population: Endless | Pool) -> Iterator[Case]:
    """Yield the coverage of the intervals over draws or runs."""
    mirror = population.runs("mirror", RUNS_TO_RESAMPLE)
    fresh = as_fresh(mirror)
    yield "fresh", resampled(gaps, fresh)
    yield "mirror", resampled(gaps, mirror)
    yield "2 draws", resampled(gaps, fresh, runs=2)
    yield "4 draws", resampled(gaps, mirror, runs=8)
    yield "stopping", stopping_coverage(fresh, TRIALS)
    yield "best of a sweep", best_coverage(fresh, TRIALS)
    yield "bounds", bound_coverage(fresh, has_no_gap=population.has_no_gap, trials=COSTLY_TRIALS)
    yield "percentiles", resampled(spread, fresh, trials=COSTLY_TRIALS)
    if isinstance(population, Endless):
        yield "paper", resampled(gaps, population.runs("paper", 900), runs=45)
    if name != "digit shards":  # which has too few records
        split = population.runs("split", 300)
        yield "split", resampled(gaps, split, trials=COSTLY_TRIALS)
    if fresh.runs[0].scores is not None:
        for metric in ("auc", "balanced_error"):
            for every in (mirror, split):
                yield metric, resampled(gaps, replace(every, loss=metric), trials=COSTLY_TRIALS)


def of_repeats(population: Endless | Pool) -> Iterator[Case]:
    """Yield the coverage where the runs share their records: over blocks, or over one draw."""
    if isinstance(population, Pool):
        every = population.runs("crossval", 1000)
        runs = 2 * every.facts.design.block
        yield "2 blocks", resampled(gaps, every, runs=runs, trials=COSTLY_TRIALS)
    else:
        yield "audit", resampled(gaps, population.runs("audit", 400), runs=32)


def of_pairs(with_penalty: Callable[[float], Endless | Pool]) -> Iterator[Case]:
    """Yield the coverage of paired comparisons between ridge regressions."""
    old, close, far = (with_penalty(p).runs("mirror", RUNS_TO_RESAMPLE) for p in (1, 1.02, 30))
    yield "paired", resampled(paired, far, old)
    yield "paired, nearly equal", resampled(paired, close, old)


def _layout(design: str, sizes: Shape) -> Selection:
    """Return a default study's runs on a pool: one block, or 16 runs."""
    block = 5 * len(sizes) if len(sizes) <= 10 else 25
    runs = block if design == "crossval" else RUNS
    return populations.layout(design, runs, len(sizes) // 2, min(sizes) // 2, sizes)


def beyond_pools(sites: Sites | Pool, design: str, sizes: Shape, trials: int) -> Iterator[Case]:
    """Yield the coverage for the wider population. Each trial has new sites."""
    study, rng, results, changes = _layout(design, sizes), default_rng(0), [], []
    for _ in range(trials):
        pool = sites.sample(sizes, rng, rng)
        new, old = pool.train(study), pool.with_penalty(len(pool.y) / 2).train(study)
        wider = beyond_pool(new, risks_of(new, weighted=False))
        results.append(wider.risk | wider.gap)
        difference = new.sums.of_pool(len(sizes)) - old.sums.of_pool(len(sizes))
        change = WiderRisks(difference, paired_risks(new, old))
        changes.append(change.risk | change.gap)
    yield f"beyond {len(sizes)} sites", coverage(results)
    yield f"beyond {len(sizes)} sites, paired", coverage(changes)


def these_sites(sites: Sites | Pool, sizes: Shape, loss: str, trials: int) -> Iterator[Case]:
    """Yield the coverage for fixed sites. Each trial has new records, and trains again."""
    study, rng = replace(_layout("crossval", sizes), loss=loss), default_rng(0)
    overall, changes, each = [], [], []
    for _ in range(trials):
        pool = sites.sample(sizes, default_rng(1), rng)
        new = site_risks(pool.train(study))
        change = new - site_risks(pool.with_penalty(len(pool.y) / 2).train(study))
        overall.append(_named(new))
        changes.append(_named(change))
        columns = {
            "left out": _each(new.roles[2], new.ends),
            "federated": _each(new.roles[1], new.ends),
            "paired": _each(change.roles[1], change.ends),
        }
        each.append(_flat(columns))
    yield "these sites", coverage(overall)
    yield "these sites, paired", coverage(changes)
    yield "one site", coverage(each)


def one_site(sites: Sites | Pool, design: str, sizes: Shape, trials: int) -> Iterator[Case]:
    """Yield the coverage of each site's intervals in a design without blocks."""
    layout, rng, results = _layout(design, sizes), default_rng(0), []
    for _ in range(trials):
        study = sites.sample(sizes, default_rng(1), rng).train(layout)
        roles = {"left out": Role.UNSEEN, "federated": Role.VAL}
        records, _ = site_records(study)
        columns = {name: by_client(study, role, records) for name, role in roles.items()}
        results.append(_flat({name: _each(columns[name], study.ends) for name in columns}))
    yield "one site", coverage(results)


def _each(sites: ByClient, ends: tuple[float, float]) -> Estimates:
    rows = zip(sites.value, *sites.interval(ends), strict=True)
    return {
        str(site): Estimate(value, None, *interval) for site, (value, *interval) in enumerate(rows)
    }


def of_attack(shift: float, runs: int, trials: int) -> Iterator[Case]:
    """Yield the coverage for the audit's attack. A loss is normal, less `shift` if trained on."""

    def trial(rng: Generator) -> Estimates:
        present, chosen = rng.random((2, runs, 100)) < 0.5
        inside, outside = present & chosen, present & ~chosen
        loss = rng.normal(size=inside.shape) - shift * inside
        result = attack(loss, inside, outside, outside_share=1 / 4)
        rates = {str(rate.false_positive): rate.true_positive for rate in result.rates}
        return {"auc": result.auc} | {name: rate for name, rate in rates.items() if rate}

    yield "attack", coverage([trial(default_rng(seed)) for seed in range(trials)])


def of_measures(population: str) -> Iterator[Case]:
    """Yield the coverage of AUC, O:E, the slope and RMSE at each site, and of their pooling."""
    for interval, trials in calibrate_sites.trials_of(population, TRIALS):
        yield interval, coverage(trials)


def experiments(data: Path | None) -> Iterator[tuple[str, Iterator[Case]]]:
    """Yield each experiment's name with its cases, which run when they are asked for."""
    real, trials = populations.real(data), COSTLY_TRIALS
    every = populations.simulated() | real
    for name, population in every.items():
        yield f"draws: {name}", of_draws(name, population)
        if name in ("stable", "lognormal", "pool of 10", "hospitals"):
            yield f"repeats: {name}", of_repeats(population)
    yield "pairs: digit shards", of_pairs(populations.digit_shards)
    for name, pool in real.items():
        yield f"pairs: {name}", of_pairs(pool.with_penalty)

    wider = {name: (sites, UNEVEN_SITES) for name, sites in populations.SITES.items()}
    wider |= {name: (real[name], (size,) * 10) for name, size in REAL_SITES.items() if name in real}
    for name, (sites, sizes) in wider.items():
        yield f"beyond: {name}", beyond_pools(sites, "crossval", sizes, trials)
        for design in ("split", "mirror") if name in ("Pareto drift", "patients") else ():
            yield f"{design}: beyond {name}", beyond_pools(sites, design, sizes, trials)
    for name, sites in populations.SITES.items():
        yield f"beyond: {name}", beyond_pools(sites, "crossval", UNEVEN_SITES * 3, trials)
        for loss in ("loss", "auc"):
            yield f"sites: {name}, {loss}", these_sites(sites, FOUR_SITES, loss, trials)
        for loss in ("observed_over_expected", "calibration_slope") if name == "uniform" else ():
            yield f"sites: {name}, {loss}", these_sites(sites, (60, 120, 300), loss, trials)
        for design in ("split", "mirror"):
            yield f"{design}: sites {name}", one_site(sites, design, FOUR_SITES, trials)
    for name, sizes in {"countries": (30, 60, 100, 150), "patients": (15, 20, 25, 30) * 3}.items():
        if name in real:
            yield f"sites: {name}", these_sites(real[name], sizes, "loss", trials)
    for name in calibrate_sites.POPULATIONS:
        yield f"measures: {name}", of_measures(name)
    for shift, runs in ((1, 16), (1, 128), (4, 128)):
        yield f"attack: shift {shift}, {runs} runs", of_attack(shift, runs, trials)
    yield from calibrate_audit.experiments(coverage)


def summary(cells: pd.DataFrame) -> pd.DataFrame:
    """Return each interval's coverage over populations and quantities, and whether it holds."""
    table = cells.groupby("interval", sort=False).coverage.agg(["size", "min", "median"])
    least = np.where(table.index == calibrate_audit.EPSILON, 0.95, EVERYWHERE)
    return table.assign(holds=(table["min"] >= least) & (table["median"] >= MOSTLY))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with the real pools' files")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the experiments' names")
    parser.add_argument("--csv", type=Path, help="a file for the coverage of every quantity")
    options, tables = parser.parse_args(), []
    for name, cases in experiments(options.data):
        if not any(part in name for part in options.only):
            continue
        for interval, table in cases:
            if len(table):
                least = f"{table.coverage.min():.1%} ({table.coverage.idxmin()})"
                print(f"{name:36}{interval:26}at least {least}", flush=True)
                tables.append(table.reset_index().assign(experiment=name, interval=interval))
    if not tables:
        parser.error(f"no experiment's name holds {' or '.join(options.only)}")
    cells = pd.concat(tables)
    if options.csv:
        cells.to_csv(options.csv, index=False)
    verdicts = summary(cells)
    print(f"\n{verdicts.round(3)}\n\n{time.process_time():.0f} CPU seconds")
    return 0 if verdicts.holds.all() else 1


if __name__ == "__main__":
    with threadpool_limits(1):  # the matrices are tiny
        sys.exit(main())
