"""Forecasts from pilots, against points measured afterwards. See `docs/forecast.md`."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import fedcmi_flwr
from fedcmi_flwr.analysis import gaps
from fedcmi_flwr.analysis.forecast import Size, forecast
from fedcmi_flwr.analysis.intervals import mean, sum_by_draw
from fedcmi_flwr.ledger import Ledger, supersample

PILOTS, PILOT_DRAWS, TARGET_DRAWS = 4, 8, 48
ROUNDS = 40


def digits() -> tuple[dict[str, Any], list[Size], list[Size]]:
    """The study, its pilot's sizes and the sizes to predict, which digits' 1,797 records limit."""
    study = {
        "data": {"source": "digits"},
        "population": {"partition": "dirichlet", "alpha": 0.5},
        "design": {"kind": "fresh"},
        "model": {"name": "mlp", "hidden": [64]},
        "train": {"rounds": ROUNDS, "lr": 0.5},
    }
    pilot = [(K, n) for K in (3, 5, 8) for n in (3, 5, 8)]
    return study, pilot, [(16, 8), (8, 16), (16, 16), (32, 8), (8, 32)]


def schools(path: Path) -> tuple[dict[str, Any], list[Size], list[Size]]:
    """Likewise for a regression. Every size draws from the same schools."""
    features = ["minrty", "sx", "ses", "meanses", "sector"]
    study = {
        "data": {"source": str(path), "label": "mAch", "client": "school", "features": features},
        "population": {"partition": "natural", "min_records": 32},
        "design": {"kind": "mirror"},
        "model": {"name": "linear"},
        "train": {"rounds": ROUNDS, "lr": 0.02},
    }
    pilot = [(K, n) for K in (3, 6, 12) for n in (2, 4, 8)]
    return study, pilot, [(24, 8), (12, 16), (24, 16), (48, 8)]


def unseen_errors(study: dict[str, Any], size: Size, draws: int, seed: int, out: Path) -> NDArray:
    """Train one size, and return the error on unseen clients of each draw."""
    K, n = size
    per_draw = 2 if study["design"]["kind"] == "mirror" else 1
    sized = {
        **study,
        "seed": seed,
        "population": {**study["population"], "clients": K, "samples": n},
        "design": {**study["design"], "runs": draws * per_draw},
        "evaluate": {"count": 1},
    }
    out = out / f"{K}x{n}"
    fedcmi_flwr.run(sized, out=out, engine="local", report=False, quiet=True)
    ledger = Ledger(out)
    default_loss = next(iter(ledger.manifest.points[0].facts.losses))
    sample = supersample(ledger.runs(0), K, default_loss, ROUNDS)
    _, _, unseen = gaps.select(sample.loss, sample.V, sample.U).mean(axis=(2, 3))
    return sum_by_draw(unseen, sample.draw) / per_draw


def trial(study: dict[str, Any], pilot: list[Size], targets: list[Size], out: Path) -> None:
    errors = {size: unseen_errors(study, size, PILOTS * PILOT_DRAWS, 0, out) for size in pilot}
    forecasts = [
        forecast([(*size, errors[size][part::PILOTS]) for size in pilot], sizes=targets)
        for part in range(PILOTS)
    ]
    later = [unseen_errors(study, size, TARGET_DRAWS, 1, out) for size in targets]

    rows = []
    for at, (K, n) in enumerate(targets):
        measured, predicted = mean(later[at]), [each.predictions[at].unseen for each in forecasts]
        rows.append(
            {
                "K": K,
                "n": n,
                "measured": measured.value,
                "its margin": (measured.high - measured.low) / 2,
                "forecast": np.mean([each.value for each in predicted]),
                "margin": np.mean([(each.high - each.low) / 2 for each in predicted]),
                "miss": np.mean([abs(each.value - measured.value) for each in predicted]),
                "held": sum(each.low <= measured.value <= each.high for each in predicted),
            }
        )
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format))
    advantage = mean(later[1] - later[0])  # the first targets double K, and then n
    print(f"advantage of more clients: {advantage.value:.3f}", end=" ")
    print(f"[{advantage.low:.3f}, {advantage.high:.3f}]")
    print(f"verdicts of {PILOTS} pilots: {[each.verdict for each in forecasts]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schools", type=Path, help="Hsb82.csv, from R's mlmRev package")
    arguments = parser.parse_args()
    cases = {"digits": digits()}
    if arguments.schools:
        cases["schools"] = schools(arguments.schools.resolve())
    for name, case in cases.items():
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as scratch:
            trial(*case, Path(scratch))


if __name__ == "__main__":
    main()
