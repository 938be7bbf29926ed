"""A whole `fedcmi run` of two rounds, report included, beside a stock Flower app of two rounds."""

import argparse
import compileall
import shutil
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import ROOT, watch
from benchmarks.workloads import WORKLOADS, write_study, write_task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=11)  # three differ too much
    for name in ("fedcmi_flwr", "clients", "strategies", "benchmarks"):  # as an installer does
        compileall.compile_dir(ROOT / name, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        write_study(replace(WORKLOADS["digits-mlp"], runs=4, rounds=2), folder := Path(scratch))
        write_task(folder)
        ours = ["fedcmi_flwr", "run", folder / "study.toml", "--out", folder / "ledger"]
        commands = {
            "stock Flower": ["benchmarks.contenders", "stock", folder],
            "fedcmi, flower": ours,
            "fedcmi, local": [*ours, "--engine", "local"],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(parser.parse_args().repeats):  # in turns
            for name, command in commands.items():
                shutil.rmtree(folder / "ledger", ignore_errors=True)
                times[name].append(watch([sys.executable, "-m", *command], every=600).seconds)
    print("| Contender | Median, s | Range | Of stock's |\n|---|---|---|---|")
    for name, own in times.items():
        median = statistics.median(own)
        share = median / statistics.median(times["stock Flower"])
        print(f"| {name} | {median:.1f} | {min(own):.1f} to {max(own):.1f} | {share:.2f} |")


if __name__ == "__main__":
    main()
