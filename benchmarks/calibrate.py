"""Bias, error and coverage of the analysis against known truth. See `docs/calibration.md`.

Each population gives a large pool of runs under each design. A trial resamples the draws of a
default study from the pool, and analyzes them as `fedcmi analyze` does.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from benchmarks.calibrate_attack import score_attack
from benchmarks.populations import RUNS_PER_DRAW, SIMULATED, DigitShards, Simulated
from fedcmi_flwr.analysis import gaps
from fedcmi_flwr.analysis.intervals import CONFIDENCE, Estimate
from fedcmi_flwr.analysis.paper import paper
from fedcmi_flwr.analysis.pooled import Range, pooled
from fedcmi_flwr.ledger import Supersample

DEFAULT_RUNS = {"fresh": 16, "mirror": 16, "paper": 45, "audit": 128, "split": 16}
# The runs in each design's pool. The fresh runs are the first of each mirrored pair.
SIMULATED_POOL = {"mirror": 4000, "paper": 3000, "audit": 1000, "split": 2000}
DIGITS_POOL = {"mirror": 800, "paper": 300, "audit": 256, "split": 400}
# The bounds cost far more than the gaps, and the paper's most of all.
TRIALS = {"gaps": 5000, "pooled": 200, "paper": 40, "attack": 200}


@dataclass(frozen=True)
class Pool:
    """Runs in independent units of equal size: draws, or the single runs of an audit."""

    design: str
    risks: NDArray  # [run, 3]
    sample: Supersample | None = None  # a split has none, and so no bounds
    loss_range: Range | None = None

    @classmethod
    def of(cls, design: str, sample: Supersample, loss_range: Range | None) -> "Pool":
        selected = gaps.select(sample.loss, sample.V, sample.U)
        return cls(design, selected.mean(axis=(2, 3)).T, sample, loss_range)

    @property
    def unit(self) -> int:
        return RUNS_PER_DRAW.get(self.design, 1)

    def resample(self, runs: int, rng: np.random.Generator) -> NDArray:
        units = rng.integers(len(self.risks) // self.unit, size=runs // self.unit)
        return (self.unit * units[:, None] + np.arange(self.unit)).ravel()

    def estimate(self, estimator: str, runs: NDArray, draw: NDArray) -> dict[str, Estimate]:
        """The gaps, which no estimator changes, or the bounds of "pooled" or "paper"."""
        if estimator == "gaps":
            return gaps.gaps(self.risks[runs], draw)
        V, U = self.sample.V[runs], self.sample.U[runs]
        selected = gaps.select(self.sample.loss[runs], V, U)
        if estimator == "pooled":
            found = pooled(selected, draw, self.loss_range)
        else:
            found = paper(selected, V, U, draw, self.loss_range)
        return {name: bound for name, bound in found.gap_bound.items() if bound.value is not None}

    def truth(self) -> dict[str, float]:
        """What an endless study of this pool finds."""
        everything = np.arange(len(self.risks))
        one_draw = np.zeros_like(everything)  # which spares the jackknife
        found = self.estimate("gaps", everything, one_draw)
        if self.sample:
            found |= self.estimate("pooled", everything, one_draw)
        return {name: estimate.value for name, estimate in found.items()}


def score(
    pool: Pool, estimator: str, truth: dict[str, float], *, runs: int, trials: int, seed: int = 0
) -> pd.DataFrame:
    """One row for each quantity. `student` is the coverage of the plain t interval."""
    rng = np.random.default_rng(seed)
    draw = np.arange(runs) // pool.unit
    found = [pool.estimate(estimator, pool.resample(runs, rng), draw) for _ in range(trials)]
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, runs // pool.unit - 1)
    rows = {}
    for name in found[0]:
        value, se, low, high = np.array([list(vars(each[name]).values()) for each in found]).T
        error = value - truth[name]
        rows[name] = {
            "truth": truth[name],
            "bias": error.mean(),
            "rmse": np.sqrt((error**2).mean()),
            "coverage": ((low <= truth[name]) & (truth[name] <= high)).mean(),
            "student": (np.abs(error) <= quantile * se).mean(),
            "widening": (high - low).mean() / (2 * quantile * se.mean()),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")


def pools(population: Simulated | DigitShards, sizes: dict[str, int]) -> Iterator[Pool]:
    pairs = population.runs("mirror", sizes["mirror"])
    samples = {
        "fresh": Supersample(*(array[::2] for array in vars(pairs).values())),
        "mirror": pairs,
    }
    samples |= {design: population.runs(design, sizes[design]) for design in ("paper", "audit")}
    yield from (Pool.of(design, own, population.loss_range) for design, own in samples.items())
    yield Pool("split", population.split_risks(sizes["split"]))


def calibrate(population: Simulated | DigitShards, sizes: dict[str, int]) -> Iterator[pd.DataFrame]:
    for pool in pools(population, sizes):
        # An audit's intervals claim only its own draw, which has no closed form.
        truth = pool.truth() | ({} if pool.design == "audit" else population.known)
        default = DEFAULT_RUNS[pool.design]
        cases = [("gaps", default)]
        if pool.design == "fresh":
            cases.append(("gaps", 4))
        if pool.sample:
            cases.append(("pooled", default))
        if pool.design == "paper" and pool.loss_range:
            cases.append(("paper", default))
        for estimator, runs in cases:
            rows = score(pool, estimator, truth, runs=runs, trials=TRIALS[estimator]).reset_index()
            yield rows.assign(design=pool.design, runs=runs, estimator=estimator)


def main() -> None:
    def show(name: str, table: pd.DataFrame) -> None:
        print(f"\n{name}\n{table.to_string(float_format='{:.4f}'.format)}", flush=True)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the digit runs")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        cases = [(name, population, SIMULATED_POOL) for name, population in SIMULATED.items()]
        cases.append(("digit shards", DigitShards(keep or Path(scratch)), DIGITS_POOL))
        for name, population, sizes in cases:
            table = pd.concat(calibrate(population, sizes))
            show(name, table.set_index(["design", "runs", "estimator", "quantity"]))
    attacks = {shift: score_attack(shift, TRIALS["attack"]) for shift in (0, 1, 2)}
    show("the audit's attack", pd.concat(attacks, names=["shift"]))


if __name__ == "__main__":
    main()
