"""Bias, error and coverage of the analysis against known truth. See `docs/calibration.md`.

Each population gives many runs under each design. A trial resamples the draws of one study from
them, and hands it to the code behind `fedcmi analyze`. Only the truth is worked out here.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special, stats

from benchmarks import populations, real_populations
from benchmarks.calibrate_attack import score_attack
from benchmarks.populations import SIMULATED, Simulated, Trained
from fedcmi_flwr.analysis.gaps import Risks, select
from fedcmi_flwr.analysis.intervals import CONFIDENCE, Estimate
from fedcmi_flwr.analysis.pooled import pooled
from fedcmi_flwr.ledger import DesignFacts, Role
from fedcmi_flwr.results.clients import percentiles
from fedcmi_flwr.results.measure import measure
from fedcmi_flwr.results.risks import ClientMeans, risks_of, run_risks
from fedcmi_flwr.results.selection import Selection

DEFAULT_RUNS = {"fresh": 16, "mirror": 16, "paper": 45, "audit": 128, "split": 16}
# All the results cost far more than the gaps alone, and the paper's bounds most of all.
TRIALS = {"gaps": 1000, "clients": 100, "pooled": 150, "paper": 20}
MIRROR_TRIALS, SPLIT_TRIALS, ATTACK_TRIALS = 2000, 300, 50
RANKS = (5, 50, 95)


def resample(every: Selection, runs: int, rng: np.random.Generator) -> Selection:
    """A study of that many runs, in whole units that are drawn from all of them."""
    size = _unit_size(every)
    rows = _rows(every, size, runs, rng)
    chosen = [replace(every.runs[row], index=at, draw=at // size) for at, row in enumerate(rows)]
    return replace(every, runs=chosen)


def _unit_size(every: Selection) -> int:
    return sum(run.draw == 0 for run in every.runs[:99]) if every.facts.design.unit == "draw" else 1


def _rows(every: Selection, size: int, runs: int, rng: np.random.Generator) -> NDArray:
    units = rng.integers(len(every.runs) // size, size=runs // size)
    return (size * units[:, None] + np.arange(size)).ravel()


def estimates(study: Selection, what: str) -> dict[str, Estimate]:
    """The gaps, weighted or not, the clients' percentiles, or the bounds of an estimator."""
    if what in ("gaps", "unweighted"):
        return _gaps(risks_of(study, weighted=what == "gaps"))
    if what == "clients":
        found = percentiles(ClientMeans.of(study), study)
        return {f"{role} {r}%": found[role][str(r)] for role in ("val", "unseen") for r in RANKS}
    if what == "pooled":
        bounds = pooled(_selected(study), study.unit, study.loss_range).gap_bound
    else:
        bounds = measure(study, what).gap_bound
    return {name: bound for name, bound in bounds.items() if bound.value is not None}


def _gaps(risks: Risks) -> dict[str, Estimate]:
    return risks.gap | {"unseen": risks.risk["unseen"]}


def _selected(study: Selection) -> NDArray:
    sample = study.supersample()
    return select(sample.loss, sample.V, sample.U)


def trial_results(
    every: Selection, what: str, runs: int, rng: np.random.Generator
) -> Iterator[dict[str, Estimate]]:
    """The `estimates` of one resampled study after another."""
    if what == "gaps" and every.facts.design.supersample:  # each run's risks need working out once
        by_run, size = run_risks(every), _unit_size(every)
        while True:
            rows = _rows(every, size, runs, rng)
            yield _gaps(Risks.of_runs(by_run[rows], np.arange(len(rows)) // size))
    while True:
        yield estimates(resample(every, runs, rng), what)


def truth(every: Selection, what: str) -> dict[str, float]:
    """What an endless study finds. Only a bounded loss's bounds share the product's code."""
    if what == "pooled" and not every.loss_range:
        return _without_a_grid(_selected(every))
    if what in ("pooled", "paper"):
        one_draw = [replace(run, draw=0) for run in every.runs]  # which spares the jackknife
        found = estimates(replace(every, runs=one_draw), "pooled")
        return {name: bound.value for name, bound in found.items()}
    sums = []
    for run in every.runs:
        role = run.table.role
        if not every.facts.design.supersample:
            role = np.where(role == Role.SPARE, Role.UNSEEN, role)
        cells, cell = np.unique(4 * run.table.client + role, return_inverse=True)
        sums.append((np.bincount(cell, every.losses(run)) / np.bincount(cell), cells))
    means = pd.Series(*map(np.concatenate, zip(*sums, strict=True)))
    client, role = np.divmod(means.index, 4)
    weight = None
    if every.whole_pool:
        by_role = means.groupby([role, client]).mean().to_numpy().reshape(3, -1)
        weight = np.bincount(every.runs[0].table.client) if what == "gaps" else None
        by_role = by_role if what == "clients" else _record_by_record(every)
    else:
        by_role = [means[role == at] for at in range(3)]
    if what == "clients":
        sides = zip(("val", "unseen"), by_role[1:], strict=True)
        return {f"{side} {r}%": np.percentile(own, r) for side, own in sides for r in RANKS}
    train, val, unseen = (np.average(own, weights=weight) for own in by_role)
    gaps = {"participation": unseen - val, "out_of_sample": val - train, "total": unseen - train}
    return gaps | {"unseen": unseen}


def _without_a_grid(selected: NDArray, bins: int = 40) -> dict[str, float]:
    """`chi2` and `moment` at the losses' own second moment. The estimator's grid ends at the
    largest loss, so under a heavy tail its value on all the runs is no limit to aim at."""
    found = {"chi2": 0.0, "moment": 0.0}
    for change in np.diff(selected, axis=0).reshape(2, -1):
        signs = np.sign(change[np.argsort(np.abs(change))])
        lean = np.array([own.mean() for own in np.array_split(signs, bins)])
        information = np.log(2) - special.entr((1 + lean) / 2) - special.entr((1 - lean) / 2)
        for name, term in (("chi2", lean**2), ("moment", 2 * information)):
            found[name] += (max(term.mean() - bins / len(signs), 0) * (change**2).mean()) ** 0.5
    return found


def _record_by_record(every: Selection) -> list[pd.Series]:
    """Each client's mean in each role, of its records' means there. The luck of how often each
    record had a role would otherwise leave the truth less exact than a centred study."""
    losses = np.array([every.losses(run) for run in every.runs], float)
    roles = np.minimum([run.table.role for run in every.runs], Role.UNSEEN)
    means = (losses.mean(axis=0, where=roles == role) for role in range(3))
    return [pd.Series(own).groupby(every.runs[0].table.client).mean() for own in means]


def score(
    every: Selection, what: str, true: dict[str, float], *, runs: int, trials: int, seed: int = 0
) -> pd.DataFrame:
    """One row for each quantity. `student` is the coverage of the plain t interval.

    `given` is the share of the trials that had an interval. One without counts as a miss, and
    `missed` is the share that had one which left out the truth.
    """
    rng = np.random.default_rng(seed)
    found = list(islice(trial_results(every, what, runs, rng), trials))
    units = len(set(resample(every, runs, rng).unit))
    quantile, rows = stats.t.ppf((1 + CONFIDENCE) / 2, units - 1), {}
    for name in found[0]:
        value, se, low, high = np.array([[*vars(each[name]).values()] for each in found], float).T
        error, rounding = value - true[name], 1e-9
        rows[name] = {
            "truth": true[name],
            "bias": error.mean(),
            "rmse": np.sqrt((error**2).mean()),
            "coverage": ((low - rounding <= true[name]) & (true[name] <= high + rounding)).mean(),
            "student": (np.abs(error) <= quantile * se).mean(),
            "widening": np.nansum(high - low) / (2 * quantile * np.nansum(se) or np.nan),
            "missed": ((true[name] < low - rounding) | (high + rounding < true[name])).mean(),
            "given": np.isfinite(se).mean(),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")


def designs(population: Simulated | Trained) -> Iterator[tuple[str, Selection]]:
    for design, count in population.designs.items():
        every = population.runs(design, count)
        if every.facts.design.paired:  # the first of each pair is a fresh run
            facts = replace(every.facts, design=DesignFacts())
            yield "fresh", replace(every, facts=facts, runs=every.runs[::2])
        yield design, every


def calibrate(population: Simulated | Trained) -> Iterator[pd.DataFrame]:
    for design, every in designs(population):
        default, facts = DEFAULT_RUNS[design], every.facts
        cases = {
            "gaps": [default] + [4] * (design == "fresh" and not facts.pool),
            "clients": [default] * every.whole_pool,
            "pooled": [default] * (design == "mirror" or (design == "fresh" and not facts.pool)),
            "paper": [default] * bool(facts.design.repeats and every.loss_range),
        }
        gap_trials = {"mirror": MIRROR_TRIALS, "split": SPLIT_TRIALS}.get(design, TRIALS["gaps"])
        for what, counts in cases.items():
            # An audit's intervals claim only its own draw, which has no closed form.
            true = counts and truth(every, what) | ({} if facts.design.audit else population.known)
            trials = gap_trials if what == "gaps" else TRIALS[what]
            for runs in counts:
                rows = score(every, what, true, runs=runs, trials=trials).reset_index()
                yield rows.assign(design=design, runs=runs, of=what)


def parser(description: str | None) -> argparse.ArgumentParser:
    command = argparse.ArgumentParser(description=description)
    command.add_argument("--keep", type=Path, help="a folder that keeps the trained runs")
    files = ", ".join(file for _, file in real_populations.FILES.values())
    command.add_argument("--data", type=Path, help=f"a folder with {files}")
    command.add_argument("--only", default="", help="the populations whose name holds this")
    return command


def every_population(options: argparse.Namespace, scratch: Path) -> dict[str, Simulated | Trained]:
    """First those on which nothing was chosen, with names that say so."""
    real = {
        name: make(options.data / file)
        for name, (make, file) in real_populations.FILES.items()
        if options.data
    }
    tuning = {
        "digit shards": populations.digit_shards((options.keep or scratch) / "digits"),
        "ridge shards": real_populations.dealt_digits("shards", 20, 20),
        "lognormal": populations.LOGNORMAL,
        "stocks": real_populations.stocks(),
        **({"schools": real.pop("schools")} if real else {}),
        **SIMULATED,
    }
    held_out = {
        "few shards": real_populations.dealt_digits("shards", 10, 20),
        "many shards": real_populations.dealt_digits("shards", 30, 10),
        "two classes": real_populations.dealt_digits("classes", 15, 10),
        **real,
        **populations.HELD_OUT,
    }
    cases = {f"held out: {name}": own for name, own in held_out.items()} | tuning
    return {name: population for name, population in cases.items() if options.only in name}


def main() -> None:
    def show(name: str, table: pd.DataFrame) -> None:
        print(f"\n{name}\n{table.to_string(float_format='{:.4f}'.format)}", flush=True)

    options = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, population in every_population(options, Path(scratch)).items():
            table = pd.concat(calibrate(population))
            show(name, table.set_index(["design", "runs", "of", "quantity"]))
    if options.only in "attack":
        attacks = {shift: score_attack(shift, ATTACK_TRIALS) for shift in (1, 2)}
        show("the audit's attack", pd.concat(attacks, names=["shift"]))
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
