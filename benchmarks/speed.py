"""`make bench`: fedcmi beside stock Flower, pfl-research and a plain loop, on the same cores."""

import argparse
import compileall
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from benchmarks import whole_studies
from benchmarks.measure import ROOT, round_seconds, seconds
from benchmarks.peak import peak_flops, round_flops
from benchmarks.workloads import WORKLOADS, write_study, write_task

LABELS = {
    "loop": "plain loop",
    "loops": "a loop on each core",
    "pfl": "pfl-research",
    "stock": "stock Flower",
    "flower": "fedcmi, flower",
    "local": "fedcmi, local",
    "bfloat16": "fedcmi, flower, bfloat16",
}
RIVALS = ("stock", "pfl", "loop", "loops")
# The time of one thread is divided by the number of cores.
ONE_THREAD = {"loop": "plain_loop", "loops": "loop_on_each_core", "pfl": "with_pfl"}
WHOLE = ("tiny", "writers", "ist")
SAME_WEIGHTS, SAME_LOSSES = 1e-3, 1e-2


@dataclass(frozen=True)
class Result:
    round: float  # seconds for one training
    weights: float  # the largest differences from fedcmi's weights, if it has them, or else NaN
    losses: float  # and from the loop's losses


def run(name: str, folders: list[Path]) -> None:
    """Have a contender train these workloads, one after another, in one process."""
    python = ROOT / ".venv-pfl" / "bin" / "python" if name == "pfl" else sys.executable
    if name in ONE_THREAD:
        seconds([python, "-m", f"benchmarks.rivals.{ONE_THREAD[name]}", *folders], threads=1)
    else:
        seconds([python, "-m", "benchmarks.contenders", name, *folders])


def read(name: str, folder: Path, weights: np.ndarray) -> Result:
    trainings = 1 if name in RIVALS else WORKLOADS[folder.name].runs
    trainings *= len(os.sched_getaffinity(0)) if name in ONE_THREAD else 1
    found = np.load(folder / f"{name}.npz")
    return Result(
        round=round_seconds(found["stamps"]) / trainings,
        weights=np.abs(found["weights"] - weights).max() if "weights" in found else math.nan,
        losses=np.abs(found["losses"] - np.load(folder / "loop.npz")["losses"]).max(),
    )


def compare(titles: list[str], names: list[str], repeats: int, peak: float) -> list[str]:
    """Print the rows of workloads with one K, and name whoever reached another model."""
    with tempfile.TemporaryDirectory() as scratch:
        folders, weights = [Path(scratch, title) for title in titles], {}
        for folder in folders:
            folder.mkdir()
            write_study(WORKLOADS[folder.name], folder)
            weights[folder] = write_task(folder)
        turns: dict[Path, dict[str, list[Result]]] = {f: defaultdict(list) for f in folders}
        for name in names * repeats:  # in turns, so that a slow minute does not fall on one
            run(name, folders)
            for folder in folders:
                turns[folder][name].append(read(name, folder, weights[folder]))
        return [
            name for f in folders for name in print_rows(f.name, turns[f], round_flops(f) / peak)
        ]


def print_rows(title: str, turns: dict[str, list[Result]], seconds_at_peak: float) -> list[str]:
    times = {name: np.median([result.round for result in turns[name]]) for name in turns}
    differ, is_comparable = [], WORKLOADS[title].is_comparable
    for name, taken in times.items():
        ratios = [f"{times[rival] / taken:.3g}" if rival in times else "" for rival in RIVALS]
        off = np.max([astuple(result)[1:] for result in turns[name]], axis=0)
        offs = ["" if math.isnan(value) else f"{value:.0e}" for value in off]
        cells = [title, LABELS[name], f"{taken:.3g}", *ratios, f"{seconds_at_peak / taken:.1%}"]
        cells += offs if is_comparable else ["masks differ", f"see {title}-no-dropout"]
        print(f"| {' | '.join(cells)} |", flush=True)
        is_same = not off[0] > SAME_WEIGHTS and off[1] <= SAME_LOSSES
        if not is_same and is_comparable and name != "bfloat16":
            differ.append(f"{title}: {LABELS[name]}")
    return differ


def compare_rounds(titles: list[str], only: list[str], repeats: int) -> list[str]:
    peak, by_clients = peak_flops(), defaultdict(list)
    columns = ["Workload", "Contender", "s a round", *(f"x {rival}" for rival in RIVALS)]
    columns += ["Of peak", "Weights off", "Losses off"]
    print(
        f"The cores' peak is {peak / 1e9:.0f} GFLOP/s in float32. A share of it counts the plain "
        "loop's operations, however few a contender needs.\n"
    )
    print(f"| {' | '.join(columns)} |\n|" + "---|" * len(columns))
    for title in titles:  # stock Flower has a node for each client, and takes long to start
        by_clients[WORKLOADS[title].clients].append(title)
    names = [name for name in LABELS if name in ("loop", *only)]
    return [name for group in by_clients.values() for name in compare(group, names, repeats, peak)]


def main() -> None:
    parser, every = argparse.ArgumentParser(description=__doc__), [*WORKLOADS, *WHOLE]
    parser.add_argument("workloads", nargs="*", default=every, help=", ".join(every))
    parser.add_argument("--repeats", type=int, default=1, help="report medians of so many")
    parser.add_argument(
        "--only", nargs="+", choices=LABELS, default=[*LABELS][:-1], help="and always the loop"
    )
    parser.add_argument("--writers", type=Path, help="MNIST as an .npz with x, y and client")
    parser.add_argument("--ist", type=Path, help="the International Stroke Trial as a .csv")
    given, start, differ = parser.parse_args(), time.monotonic(), []
    if unknown := set(given.workloads) - {*every}:
        parser.error(f"there is no workload {min(unknown)}")
    for file in given.writers, given.ist:
        if file and not file.is_file():
            parser.error(f"there is no file {file}")
    for name in ("fedcmi_flwr", "clients", "strategies", "benchmarks"):  # as an installer does
        compileall.compile_dir(ROOT / name, quiet=1)

    if titles := [title for title in given.workloads if title in WORKLOADS]:
        differ = compare_rounds(titles, given.only, given.repeats)
    if {*WHOLE} & {*given.workloads}:
        print("\n| Whole study | Contender | Seconds | Of stock's | How |\n|" + "---|" * 5)
    if "tiny" in given.workloads:
        whole_studies.tiny(max(2, given.repeats))
    for title, measure in ("writers", whole_studies.writers), ("ist", whole_studies.ist):
        if title in given.workloads and (file := getattr(given, title)):
            measure(file.resolve())
        elif title in given.workloads:
            print(f"| {title} | | not run | | it needs --{title} FILE |")
    print(f"\nAll this took {(time.monotonic() - start) / 60:.1f} minutes.")
    if differ:
        raise SystemExit(f"These did not reach the same model: {differ}")


if __name__ == "__main__":
    main()
