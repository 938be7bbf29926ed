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

from benchmarks.populations import RUNS_PER_DRAW, SIMULATED, DigitShards, Simulated
from fedcmi_flwr.analysis import gaps
from fedcmi_flwr.analysis.intervals import LEVEL, Estimate
from fedcmi_flwr.analysis.paper import paper
from fedcmi_flwr.analysis.pooled import pooled
from fedcmi_flwr.ledger import Supersample

DEFAULT_RUNS = {"fresh": 16, "mirror": 16, "paper": 45, "audit": 128, "split": 16}
# The runs in each design's pool. The fresh runs are the first of each mirrored pair.
SIMULATED_POOL = {"mirror": 4000, "paper": 3000, "audit": 1000, "split": 2000}
DIGITS_POOL = {"mirror": 800, "paper": 300, "audit": 128, "split": 400}
BOUNDS = ("sqrt", "fast")


@dataclass(frozen=True)
class Pool:
    """Runs in independent units of equal size: draws, or the single runs of an audit."""

    design: str
    risks: NDArray  # [run, 3]
    sample: Supersample | None = None  # a split has none, and so no bounds

    @classmethod
    def of(cls, design: str, sample: Supersample) -> "Pool":
        selected = gaps.select(sample.loss, sample.V, sample.U)
        return cls(design, selected.mean(axis=(2, 3)).T, sample)

    @property
    def unit(self) -> int:
        return RUNS_PER_DRAW.get(self.design, 1)

    def resample(self, runs: int, rng: np.random.Generator) -> NDArray:
        units = rng.integers(len(self.risks) // self.unit, size=runs // self.unit)
        return (self.unit * units[:, None] + np.arange(self.unit)).ravel()

    def estimate(self, estimator: str, runs: NDArray) -> dict[str, Estimate]:
        """The gaps, which no estimator changes, or the bounds of "pooled" or "paper"."""
        draw = np.arange(len(runs)) // self.unit
        if estimator == "gaps":
            return gaps.gaps(self.risks[runs], draw)
        V, U = self.sample.V[runs], self.sample.U[runs]
        selected = gaps.select(self.sample.loss[runs], V, U)
        if estimator == "pooled":
            found = pooled(selected, draw, (0, 1))
        else:
            found = paper(selected, V, U, draw, (0, 1))
        return {name: found.gap_bound[name] for name in BOUNDS}

    def truth(self) -> dict[str, float]:
        """What an endless study of this pool finds."""
        everything = np.arange(len(self.risks))
        found = self.estimate("gaps", everything)
        if self.sample:
            found |= self.estimate("pooled", everything)
        return {name: estimate.value for name, estimate in found.items()}


def score(
    pool: Pool, estimator: str, truth: dict[str, float], *, runs: int, trials: int, seed: int = 0
) -> pd.DataFrame:
    """One row for each quantity. `student` is the coverage of the plain t interval."""
    rng = np.random.default_rng(seed)
    found = [pool.estimate(estimator, pool.resample(runs, rng)) for _ in range(trials)]
    quantile = stats.t.ppf((1 + LEVEL) / 2, runs // pool.unit - 1)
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


def calibrate(
    population: Simulated | DigitShards, sizes: dict[str, int], trials: int
) -> Iterator[pd.DataFrame]:
    pairs = population.runs("mirror", sizes["mirror"])
    pools = [
        Pool.of("fresh", Supersample(*(array[::2] for array in vars(pairs).values()))),
        Pool.of("mirror", pairs),
        *(Pool.of(kind, population.runs(kind, sizes[kind])) for kind in ("paper", "audit")),
        Pool("split", population.split_risks(sizes["split"])),
    ]
    for pool in pools:
        # An audit's intervals claim only its own draw, which has no closed form.
        truth = pool.truth() | ({} if pool.design == "audit" else population.known)
        default = DEFAULT_RUNS[pool.design]
        cases = [("gaps", default, trials)]
        if pool.design == "fresh":
            cases.append(("gaps", 4, trials))
        # The bounds cost far more than the gaps, and the paper's most of all.
        if pool.sample:
            cases.append(("pooled", default, trials // 10))
        if pool.design == "paper":
            cases.append(("paper", default, trials // 50))
        for estimator, runs, count in cases:
            rows = score(pool, estimator, truth, runs=runs, trials=max(count, 1)).reset_index()
            yield rows.assign(design=pool.design, runs=runs, estimator=estimator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="for gaps; bounds get a tenth")
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps the digit runs for next time"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cases = [(name, population, SIMULATED_POOL) for name, population in SIMULATED.items()]
        cases.append(("digit shards", DigitShards(arguments.keep or Path(scratch)), DIGITS_POOL))
        for name, population, sizes in cases:
            table = pd.concat(calibrate(population, sizes, arguments.trials))
            table = table.set_index(["design", "runs", "estimator", "quantity"])
            print(f"\n{name}\n{table.to_string(float_format='{:.4f}'.format)}", flush=True)


if __name__ == "__main__":
    main()
