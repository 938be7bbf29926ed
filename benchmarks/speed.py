"""`make bench`: fedcmi beside stock Flower, pfl-research and a plain loop, on the same cores."""

import argparse
import math
import os
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT, watch
from benchmarks.peak import peak_flops, round_flops
from benchmarks.workloads import WORKLOADS, write_study, write_task

LABELS = {
    "loop": "plain loop",
    "pfl": "pfl-research",
    "stock": "stock Flower",
    "flower": "fedcmi, flower",
    "local": "fedcmi, local",
    "one-core": "fedcmi, local, one core",
    "bfloat16": "fedcmi, flower, bfloat16",
}
RIVALS = ("stock", "pfl", "loop")
ONE_THREAD = ("loop", "pfl", "one-core")  # and credited with perfect use of all the cores
SAME_WEIGHTS, SAME_LOSSES = 1e-3, 1e-2


@dataclass(frozen=True)
class Result:
    round: float  # seconds for one training
    evaluation: float
    start: float
    peak: float
    weights: float  # the largest differences from fedcmi's weights, if it has them, or else NaN
    losses: float  # and from the loop's losses


def measure(name: str, folder: Path, runs: int, weights: np.ndarray) -> Result:
    python = ROOT / ".venv-pfl" / "bin" / "python" if name == "pfl" else sys.executable
    rival = {"pfl": "with_pfl", "loop": "plain_loop"}.get(name)
    module = [f"benchmarks.rivals.{rival}"] if rival else ["benchmarks.contenders", name]
    watched = watch([python, "-m", *module, folder], threads=1 if name in ONE_THREAD else None)
    trainings = 1 if name in RIVALS else runs
    trainings *= len(os.sched_getaffinity(0)) if name in ONE_THREAD else 1
    found = np.load(folder / f"{name}.npz")
    # The first round also warms up, and the last also evaluates.
    stamps = found["stamps"]
    round_ = (stamps[-2] - stamps[0]) / (len(stamps) - 2)
    return Result(
        round=round_ / trainings,
        evaluation=max(stamps[-1] - stamps[-2] - round_, 0) / trainings,
        start=stamps[0] - round_ - watched.started,
        peak=watched.peak,
        weights=np.abs(found["weights"] - weights).max() if "weights" in found else math.nan,
        losses=np.abs(found["losses"] - np.load(folder / "loop.npz")["losses"]).max(),
    )


def compare(title: str, names: list[str], repeats: int, peak: float) -> list[str]:
    """Print a workload's rows, and give those contenders that reached another model."""
    workload = WORKLOADS[title]
    applies = {"bfloat16": title == "mnist-cnn-n100", "one-core": workload.is_own}
    names = [name for name in LABELS if name in ("loop", *names) and applies.get(name, True)]
    with tempfile.TemporaryDirectory() as scratch:
        write_study(workload, folder := Path(scratch))
        weights, flops = write_task(folder), round_flops(folder)
        # In turns, so that a slow minute does not fall on one contender.
        turns = [
            {name: measure(name, folder, workload.runs, weights) for name in names}
            for _ in range(repeats)
        ]
    results = {
        name: Result(*np.median([astuple(turn[name]) for turn in turns], axis=0)) for name in names
    }
    differ = []
    for name, own in results.items():
        ratios = [f"{results[r].round / own.round:.3g}" if r in results else "" for r in RIVALS]
        off = np.max([(turn[name].weights, turn[name].losses) for turn in turns], axis=0)
        offs = ["" if math.isnan(value) else f"{value:.0e}" for value in off]
        cells = [
            title,
            LABELS[name],
            f"{own.round:.3g}",
            *ratios,
            f"{flops / own.round / peak:.1%}",
        ]
        cells += [f"{own.start:.0f}", f"{own.evaluation:.2g}", f"{own.peak:.1f}"]
        cells += offs if workload.is_comparable else ["masks differ", f"see {title}-no-dropout"]
        print(f"| {' | '.join(cells)} |", flush=True)
        is_same = not off[0] > SAME_WEIGHTS and off[1] <= SAME_LOSSES
        if not is_same and workload.is_comparable and name != "bfloat16":
            differ.append(f"{title}: {LABELS[name]}")
    return differ


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=1, help="report medians of so many")
    parser.add_argument(
        "--only", nargs="+", choices=LABELS, default=list(LABELS), help="and always the loop"
    )
    given, peak = parser.parse_args(), peak_flops()
    if unknown := set(given.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    print(
        f"The cores' peak is {peak / 1e9:.0f} GFLOP/s in float32. A share of it counts the plain "
        "loop's operations, however few a contender needs.\n\n"
        "| Workload | Contender | s a round | x stock | x pfl | x loop | Of peak | Start, s "
        "| Evaluation, s | Peak GiB | Weights off | Losses off |\n|" + "---|" * 12
    )
    differ = [
        name
        for title in given.workloads
        for name in compare(title, given.only, given.repeats, peak)
    ]
    if differ:
        raise SystemExit(f"These did not reach the same model: {differ}")


if __name__ == "__main__":
    main()
