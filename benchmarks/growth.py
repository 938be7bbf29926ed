"""How time and memory grow with runs, clients, samples and rounds."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.measure import Watched, watch
from benchmarks.workloads import Workload, write_study

BASE = Workload("mlp", (64,), clients=100, samples=20, runs=16, rounds=10, memory=0.5)
CASES = {
    "16 runs, K = 100, n = 20": BASE,
    "160 runs": replace(BASE, runs=160),
    "K = 1,000": replace(BASE, clients=1000),
    "n = 200": replace(BASE, samples=200),
}
LONG = replace(BASE, clients=20, rounds=1000)


def run(workload: Workload, engine: str, every: float) -> tuple[Watched, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        write_study(workload, Path(folder))
        watched = watch(
            [sys.executable, "-m", "benchmarks.contenders", engine, folder], every=every
        )
        return watched, np.load(Path(folder, f"{engine}.npz"))["stamps"]


def main() -> None:
    print("| Study | Seconds after round 1 | Peak GiB |\n|---|---|---|")
    for name, workload in CASES.items():
        watched, stamps = run(workload, "local", every=0.5)
        print(f"| {name} | {stamps[-1] - stamps[0]:.1f} | {watched.peak:.2f} |", flush=True)
    watched, stamps = run(LONG, "flower", every=2)
    times, sizes = np.array(watched.memory).T
    for round_ in (100, 500, 980):
        print(f"On Flower, round {round_}: {np.interp(stamps[round_], times, sizes):.3f} GiB")


if __name__ == "__main__":
    main()
