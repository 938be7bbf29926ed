"""Coverage of the gaps' intervals when `design.margin` chooses the runs. See `docs/stopping.md`.

A trial resamples draws from a population's many runs, for as long as the product's rule asks.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchmarks.calibrate import truth
from benchmarks.populations import SIMULATED
from fedcmi_flwr.analysis.gaps import Risks
from fedcmi_flwr.analysis.stopping import FIRST_LOOK, first_count, next_count
from fedcmi_flwr.results.risks import risks_of, run_risks
from fedcmi_flwr.results.selection import Selection
from fedcmi_flwr.results.stopping import reach_of

GAPS = ("participation", "out_of_sample")
MOST_RUNS, RUNS = 512, 1000
# Each margin is what a plain normal interval reaches at so many draws.
DRAWS = (16, 64)
# A population, its design, and the trials. Those of a whole pool cost far more.
CASES = [
    ("stable", "fresh", 1000),
    ("stable", "mirror", 1000),
    ("memoriser", "fresh", 1000),
    ("averaging", "fresh", 1000),
    ("rare clients", "fresh", 1000),
    ("stable, 100 clients", "mirror", 1000),
    ("stable, 10 clients", "split", 100),
]


def resampler(every: Selection) -> Callable[[NDArray], Risks]:
    """From the draws that a study chose, to its risks."""
    size, by_run = 1 + every.facts.design.paired, run_risks(every)

    def risks(draws: NDArray) -> Risks:
        rows = (size * draws[:, None] + np.arange(size)).ravel()
        if not every.whole_pool:  # what `risks_of` comes to, without reading each run again
            return Risks.of_runs(by_run[rows], np.arange(len(rows)) // size)
        runs = [replace(every.runs[row], index=at, draw=at) for at, row in enumerate(rows)]
        return risks_of(replace(every, runs=runs))

    return risks


def stop(risks: Callable[[NDArray], Risks], order: NDArray, margin: float) -> int:
    """The count at which a study stops, whose draws come in that order."""

    @cache
    def is_within(count: int) -> bool:
        reach = reach_of(risks(order[:count]))
        return reach is not None and reach <= margin

    draws = first_count(FIRST_LOOK, len(order))
    while (wanted := next_count(draws, FIRST_LOOK, len(order), is_within)) > draws:
        draws = wanted
    return draws


def score(every: Selection, trials: int, seed: int = 0) -> pd.DataFrame:
    """One row for each margin, with the median draws and each gap's coverage."""
    size, true, risks = 1 + every.facts.design.paired, truth(every, "gaps"), resampler(every)
    rng, units, rows = np.random.default_rng(seed), len(every.runs) // size, []
    whole = risks(np.arange(units)).gap
    spread = max(whole[name].se for name in GAPS) * units**0.5
    for margin in 1.96 * spread / np.sqrt(DRAWS):
        found = []
        for order in rng.integers(units, size=(trials, MOST_RUNS // size)):
            draws = stop(risks, order, margin)
            gaps = risks(order[:draws]).gap
            found.append([draws, *(gaps[n].low <= true[n] <= gaps[n].high for n in GAPS)])
        counts, *covered = np.array(found).T
        coverage = dict(zip(GAPS, np.mean(covered, axis=1), strict=True))
        rows.append({"margin": margin, "trials": trials, "draws": np.median(counts), **coverage})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the populations whose name holds this")
    only = parser.parse_args().only
    tables = {
        (name, design): score(SIMULATED[name].runs(design, RUNS), trials)
        for name, design, trials in CASES
        if only in name
    }
    print(pd.concat(tables).droplevel(-1).to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
