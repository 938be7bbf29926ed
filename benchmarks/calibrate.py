"""Bias, error and coverage of the analysis against known truth. See `docs/calibration.md`.

Each population gives many runs under each design. A trial resamples the draws of one study from
them, and hands it to the code behind `fedcmi analyze`. Only the truth is worked out here.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks import populations
from benchmarks.calibrate_attack import score_attack
from benchmarks.populations import SIMULATED, Simulated, Trained
from fedcmi_flwr.analysis.intervals import CONFIDENCE, Estimate
from fedcmi_flwr.ledger import DesignFacts, Role
from fedcmi_flwr.results.measure import measure
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection

DEFAULT_RUNS = {"fresh": 16, "mirror": 16, "paper": 45, "audit": 128, "split": 16}
# All the results cost far more than the gaps alone, and the paper's bounds most of all.
TRIALS = {"gaps": 4000, "unweighted": 1000, "clients": 200, "pooled": 200, "paper": 40}
ATTACK_TRIALS = 200
RANKS = (5, 50, 95)


def resample(every: Selection, runs: int, rng: np.random.Generator) -> Selection:
    """A study of that many runs, in whole units that are drawn from all of them."""
    size = sum(run.draw == 0 for run in every.runs[:99]) if every.facts.design.unit == "draw" else 1
    units = rng.integers(len(every.runs) // size, size=runs // size)
    rows = (size * units[:, None] + np.arange(size)).ravel()
    chosen = [replace(every.runs[row], index=at, draw=at // size) for at, row in enumerate(rows)]
    return replace(every, runs=chosen)


def estimates(study: Selection, what: str) -> dict[str, Estimate]:
    """One of `TRIALS`: the gaps, the clients' percentiles, or the bounds of an estimator."""
    if what in ("gaps", "unweighted"):
        risks = risks_of(study, weighted=what == "gaps")
        return risks.gap | {"unseen": risks.risk["unseen"]}
    if what == "clients":
        found = measure(study).percentiles
        return {f"{role} {r}%": found[role][str(r)] for role in ("val", "unseen") for r in RANKS}
    bounds = measure(study, what).gap_bound
    return {name: bound for name, bound in bounds.items() if bound.value is not None}


def truth(every: Selection, what: str) -> dict[str, float]:
    """What an endless study finds. Only the bounds share any arithmetic with the product."""
    if what in ("pooled", "paper"):
        one_draw = [replace(run, draw=0) for run in every.runs]  # which spares the jackknife
        found = estimates(replace(every, runs=one_draw), "pooled")
        return {name: bound.value for name, bound in found.items()}
    sums = []
    for run in every.runs:
        role = run.table.role
        if not every.facts.design.supersample:
            role = np.where(role == Role.SPARE, Role.UNSEEN, role)
        rows = pd.Series(every.losses(run), dtype=float).groupby(4 * run.table.client + role)
        sums.append(rows.mean())
    means = pd.concat(sums)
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

    `given` is the share of the trials that had an interval. One without counts as a miss.
    """
    rng = np.random.default_rng(seed)
    found = [estimates(resample(every, runs, rng), what) for _ in range(trials)]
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
            "widening": np.nanmean(high - low) / (2 * quantile * np.nanmean(se) or np.nan),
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
            "gaps": [default] + [4] * (design in ("fresh", "split")),
            "unweighted": [default] * every.whole_pool,
            "clients": [default] * (not facts.design.supersample),
            "pooled": [default] * (facts.design.supersample and not facts.pool),
            "paper": [default] * bool(facts.design.repeats and every.loss_range),
        }
        for what, counts in cases.items():
            # An audit's intervals claim only its own draw, which has no closed form.
            true = counts and truth(every, what) | ({} if facts.design.audit else population.known)
            for runs in counts:
                rows = score(every, what, true, runs=runs, trials=TRIALS[what]).reset_index()
                yield rows.assign(design=design, runs=runs, of=what)


def parser(description: str | None) -> argparse.ArgumentParser:
    command = argparse.ArgumentParser(description=description)
    command.add_argument("--keep", type=Path, help="a folder that keeps the trained runs")
    command.add_argument("--hospitals", type=Path, help="the four heart disease tables, as one CSV")
    command.add_argument("--schools", type=Path, help="Hsb82 of the R package mlmRev, as CSV")
    command.add_argument("--only", default="", help="the populations whose name holds this")
    return command


def every_population(options: argparse.Namespace, scratch: Path) -> dict[str, Simulated | Trained]:
    folder = options.keep or scratch
    cases = SIMULATED | {
        "digit shards": populations.digit_shards(folder / "digits"),
        "stocks": populations.stocks(folder / "stocks"),
    }
    for name in ("hospitals", "schools"):
        if file := getattr(options, name):
            cases[name] = getattr(populations, name)(file, folder / name)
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
        attacks = {shift: score_attack(shift, ATTACK_TRIALS) for shift in (0, 1, 2)}
        show("the audit's attack", pd.concat(attacks, names=["shift"]))


if __name__ == "__main__":
    main()
