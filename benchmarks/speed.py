"""`make bench`: fedcmi beside stock Flower, pfl-research and a plain loop, on the same cores."""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import ROOT, watch
from benchmarks.workloads import WORKLOADS, write_study, write_task

OURS = ("flower", "local", "bfloat16")
LABELS = {
    "stock": "stock Flower",
    "pfl": "pfl-research",
    "loop": "plain loop",
    "flower": "fedcmi, flower",
    "local": "fedcmi, local",
    "bfloat16": "fedcmi, flower, bfloat16",
}
SAME_WEIGHTS, SAME_LOSSES = 1e-3, 1e-2


@dataclass(frozen=True)
class Result:
    round: float  # seconds for one training
    evaluation: float
    start: float
    peak: float
    weights: float | None  # the largest differences from fedcmi's weights and the loop's losses
    losses: float


def measure(name: str, folder: Path, runs: int, weights: np.ndarray) -> Result:
    cores = len(os.sched_getaffinity(0))
    # pfl and the loop run on one thread, and are credited with perfect use of all the cores.
    if name == "pfl":
        python = ROOT / ".venv-pfl" / "bin" / "python"
        watched = watch([python, "-m", "benchmarks.rivals.with_pfl", folder], threads=1)
    elif name == "loop":
        watched = watch([sys.executable, "-m", "benchmarks.rivals.plain_loop", folder], threads=1)
    else:
        watched = watch([sys.executable, "-m", "benchmarks.contenders", name, folder])
    trainings = runs if name in OURS else 1 if name == "stock" else cores
    found = np.load(folder / f"{name}.npz")
    # The first round also warms up, and the last also evaluates.
    stamps = found["stamps"]
    round_ = (stamps[-2] - stamps[0]) / (len(stamps) - 2)
    return Result(
        round=round_ / trainings,
        evaluation=max(stamps[-1] - stamps[-2] - round_, 0) / trainings,
        start=stamps[0] - round_ - watched.started,
        peak=watched.peak,
        weights=np.abs(found["weights"] - weights).max() if "weights" in found else None,
        losses=np.abs(found["losses"] - np.load(folder / "loop.npz")["losses"]).max(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    print(
        "| Workload | Contender | s a round | x stock | x pfl | Start, s | Evaluation, s "
        "| Peak GiB | Weights off | Losses off |\n|" + "---|" * 10
    )
    differ = []
    for title in parser.parse_args().workloads:
        workload = WORKLOADS[title]
        names = ["loop", "pfl", "stock", "flower", "local"]
        names += ["bfloat16"] if title == "mnist-cnn-n100" else []
        with tempfile.TemporaryDirectory() as scratch:
            write_study(workload, Path(scratch))
            weights = write_task(Path(scratch))
            results = {name: measure(name, Path(scratch), workload.runs, weights) for name in names}
        for name, own in results.items():
            stock, pfl = (results[rival].round / own.round for rival in ("stock", "pfl"))
            off = "" if own.weights is None else f"{own.weights:.0e}"
            print(
                f"| {title} | {LABELS[name]} | {own.round:.3g} | {stock:.3g} | {pfl:.3g} "
                f"| {own.start:.0f} | {own.evaluation:.2g} | {own.peak:.1f} | {off} "
                f"| {own.losses:.0e} |",
                flush=True,
            )
            if name != "bfloat16" and (
                (own.weights or 0) > SAME_WEIGHTS or own.losses > SAME_LOSSES
            ):
                differ.append(f"{title}: {LABELS[name]}")
    if differ:
        raise SystemExit(f"These did not reach the same model: {differ}")


if __name__ == "__main__":
    main()
