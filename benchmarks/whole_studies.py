"""The benchmark's rows for whole commands, from their start to a written report."""

import importlib
import itertools
import math
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

import fedcmi_flwr
from benchmarks.measure import round_seconds, seconds
from benchmarks.workloads import WORKLOADS, Workload, write_study, write_task

MARGIN = 0.01
PILOT_DRAWS, REPEATS = 8, 15  # the paper trains each draw 15 times
STOCK_ROUNDS = 12  # that are played, to time one


def fedcmi_seconds(*arguments: str | Path, out: Path | None = None) -> float:
    """Time `fedcmi run` into a new ledger."""
    with tempfile.TemporaryDirectory() as scratch:
        ledger = out or Path(scratch, "ledger")
        return seconds([sys.executable, "-m", "fedcmi_flwr", "run", *arguments, "--out", ledger])


def stock_seconds(folder: Path) -> float:
    return seconds([sys.executable, "-m", "benchmarks.contenders", "stock", folder])


def print_row(title: str, name: str, taken: float, stock: float | None, how: str) -> None:
    share = f"{taken / stock:.2g}" if stock else ""
    print(f"| {title} | {name} | {taken:,.1f} | {share} | {how} |", flush=True)


def tiny(repeats: int) -> None:
    """Time a study of four runs and two rounds, beside one such training in stock Flower."""
    importlib.import_module("matplotlib.font_manager")  # which builds its cache once for a user
    with tempfile.TemporaryDirectory() as scratch:
        write_study(replace(WORKLOADS["digits-mlp"], runs=4, rounds=2), folder := Path(scratch))
        write_task(folder)
        study = folder / "study.toml"
        turns = [
            (stock_seconds(folder), fedcmi_seconds(study), fedcmi_seconds(study, "--engine=local"))
            for _ in range(repeats)
        ]
    names = "stock Flower", "fedcmi, flower", "fedcmi, local"
    stock = statistics.median(turn[0] for turn in turns)
    for name, times in zip(names, zip(*turns, strict=True), strict=True):
        how = f"the median of {repeats}, from {min(times):.1f} to {max(times):.1f}"
        print_row("tiny", name, statistics.median(times), stock, how)


def writers(file: Path) -> None:
    """Time how long it takes to know both gaps within the margin, on MNIST by writer.

    fedcmi's study is timed whole. Stock Flower's is multiplied out, from a measured round and the
    draws that the paper's design needs. It is charged one start, and nothing for scoring.
    """
    workload = Workload("mlp", (28, 28), 20, 50, runs=2, rounds=80, lr=0.1, source=str(file))
    with tempfile.TemporaryDirectory() as scratch:
        write_study(replace(workload, rounds=STOCK_ROUNDS), folder := Path(scratch))
        write_task(folder)
        whole = stock_seconds(folder)
        round_ = round_seconds(np.load(folder / "stock.npz")["stamps"])

        write_study(workload, folder, design={"margin": MARGIN})
        taken = fedcmi_seconds(folder / "study.toml", out=folder / "ours")
        (ours,) = fedcmi_flwr.analyze(folder / "ours").points

        write_study(workload, folder, {"kind": "paper", "draws": PILOT_DRAWS, "repeats": REPEATS})
        pilot = fedcmi_flwr.run(
            folder / "study.toml", out=folder / "pilot", engine="local", report=False, quiet=True
        )
    gaps = "out_of_sample", "participation"
    deviation = max(pilot.points[0].gap[name].se or math.nan for name in gaps) * PILOT_DRAWS**0.5
    draws = draws_needed(deviation)
    start = whole - STOCK_ROUNDS * round_
    stock = start + draws * REPEATS * workload.rounds * round_
    how = (
        f"multiplied out: {start:.0f} s to start + {draws} draws x {REPEATS} runs x "
        f"{workload.rounds} rounds x {round_:.3g} s, as the gaps' larger sd was {deviation:.2g} "
        f"over {PILOT_DRAWS} draws"
    )
    print_row("writers", "stock Flower", stock, stock, how)
    ends = [(gap.value, gap.low, gap.high) for gap in map(ours.gap.__getitem__, gaps)]
    widths = np.diff(np.array(ends, float)[:, [1, 0, 2]]).max(axis=1)
    how = f"timed whole: {ours.runs} runs, to half-widths of {widths[0]:.4f} and {widths[1]:.4f}"
    print_row("writers", "fedcmi, flower", taken, stock, how)


def draws_needed(deviation: float) -> int:
    """Return the fewest draws whose Student interval is within the margin."""
    if not math.isfinite(deviation):
        raise SystemExit("the paper's design gave no standard error")
    counts = itertools.count(3)
    return next(n for n in counts if stats.t.ppf(0.975, n - 1) * deviation <= MARGIN * n**0.5)


def ist(file: Path) -> None:
    """Time the validation of the default model over the countries of a stroke trial."""
    taken = fedcmi_seconds(file, "--label", "ID14", "--client", "COUNTRY")
    print_row("ist", "fedcmi, flower", taken, None, "timed whole")
