"""What centring does to the gaps of a `split` of a pool. See `docs/calibration.md`."""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.calibrate import DEFAULT_RUNS, resample, truth
from benchmarks.populations import SIMULATED
from fedcmi_flwr.analysis.gaps import GAPS
from fedcmi_flwr.results.risks import risks_of
from fedcmi_flwr.results.selection import Selection


def score_centring(every: Selection, known: dict[str, float], trials: int) -> pd.DataFrame:
    """For each gap: its error and coverage, and how many times less it varies than uncentred."""
    rng, found = np.random.default_rng(0), []
    for _ in range(trials):
        study = resample(every, DEFAULT_RUNS["split"], rng)
        risks = risks_of(study)
        both = risks.gap, replace(risks, centred=None).gap
        found.append([[(gap.value, gap.low, gap.high) for gap in own.values()] for own in both])
    value, low, high = np.array(found, float).transpose(3, 1, 0, 2)
    true = pd.Series(known or truth(every, "gaps"))[[*GAPS]].to_numpy()
    covered = ((low - 1e-9 <= true) & (true <= high + 1e-9)).mean(axis=1)
    with np.errstate(divide="ignore"):
        cut = value[1].var(axis=0) / value[0].var(axis=0)
    columns = {
        "truth": true,
        "bias": (value[0] - true).mean(axis=0),
        "rmse": np.sqrt(((value[0] - true) ** 2).mean(axis=0)),
        "variance cut": cut,
        "coverage": covered[0],
        "uncentred": covered[1],
    }
    return pd.DataFrame(columns, index=GAPS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    for name in ("stable, 10 clients", "stable, 100 clients"):
        table = score_centring(SIMULATED[name].runs("split", 1000), {}, trials)
        print(f"\n{name}\n{table.to_string(float_format='{:.4f}'.format)}", flush=True)


if __name__ == "__main__":
    main()
