"""`make gpu-check`: every trainer on a GPU against the CPU, in one process and without Ray."""

import argparse
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.operations import count
from benchmarks.workloads import WORKLOADS, Workload, write_study
from fedcmi_flwr.clients.devices import no_gpu, usable_gpus
from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.planning.plan import plan_simulation
from fedcmi_flwr.sampling.catalog import Catalog
from fedcmi_flwr.strategies.interface import Task
from fedcmi_flwr.strategies.stack import StackedRun, start_stack
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options

SAME = 1e-4


@dataclass(frozen=True)
class Case:
    workload: Workload
    trainer: str
    keys: dict[str, Any] = field(default_factory=dict)


def make_case(title: str, trainer: str, keys: dict[str, Any] | None = None, **sizes: int) -> Case:
    return Case(replace(WORKLOADS[title], **sizes), trainer, keys or {})


PRIVATE = {"privacy.level": "record"}
# Adam turns the rounding of a gradient that should be 0 into a step, unless eps is well above it.
STEADY = {"optimizer.options": {"eps": 1e-4}}
CASES = {
    "digits-mlp": make_case("digits-mlp", "batched"),
    "mnist-mlp": make_case("mnist-mlp", "batched", runs=4),
    "mnist-cnn": make_case("mnist-cnn-n10", "batched", clients=10),
    "cifar-cnn": make_case("cifar-cnn", "batched", {"train.augment": True}, epochs=1),
    "own-table": make_case("own-table", "vectorized", STEADY),
    "own-mlp": make_case("own-mlp", "vectorized"),
    "own-mlp, private": make_case("own-mlp", "vectorized", PRIVATE, runs=4),
    "own-transformer": make_case("own-transformer", "vectorized", STEADY, runs=4),
    "own-logistic": make_case("own-logistic", "vectorized"),
    # A plan would decline this one. Beside the next, it shows whether a GPU should not.
    "own-lenet, forced": make_case("own-lenet", "vectorized"),
    "own-lenet": make_case("own-lenet", "sequential"),
    "own-lstm": make_case("own-lstm", "sequential"),
    "own-function": make_case("own-function", "sequential", runs=2),
}


@dataclass(frozen=True)
class Round:
    seconds: float
    change: np.ndarray  # of the weights, [run, weight]
    losses: np.ndarray


def start(case: Case, folder: Path, device: str) -> tuple[Node, list[StackedRun]]:
    job = make_job(
        read_study(folder / "study.toml", case.keys), None, make_options(device=device), {}
    )
    plan = plan_simulation(job, catalog := Catalog(), lambda event: None)
    runs = start_stack(plan.points, [(0, run) for run in range(case.workload.runs)], job.code)
    for run in runs:
        run.setup = replace(run.setup, trainer=case.trainer)
    return Node(job, catalog), runs


def play(node: Node, runs: list[StackedRun]) -> Round:
    """Time the faster of two first rounds, after one to warm up. A reply waits for the device."""
    seats = [np.flatnonzero(run.assignment.takes_part).tolist() for run in runs]
    requests = [
        run.request(Task(chosen, run.state.weights), 1)
        for run, chosen in zip(runs, seats, strict=True)
    ]
    stamps = []
    for _ in range(3):
        replies = node.reply(requests, training=True)
        stamps.append(time.perf_counter())
    scored = node.reply(requests, training=False)
    if not all(reply.finite for reply in (*replies, *scored)):
        raise FloatingPointError("it overflowed")
    sizes = np.array(
        [run.assignment.trained[chosen].sum() for run, chosen in zip(runs, seats, strict=True)]
    )
    return Round(
        np.diff(stamps).min(),
        np.concatenate([reply.arrays["update"] for reply in replies]) / sizes[:, None],
        np.concatenate([reply.arrays["loss.cross_entropy"] for reply in scored]),
    )


def check(title: str, case: Case, device: str) -> bool:
    """Print a case's row, and return whether the device agreed."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            write_study(case.workload, folder := Path(scratch))
            cpu, other = (play(*start(case, folder, name)) for name in ("cpu", device))
            # One task at a time, the meta device would take longer than all the rest.
            counts = None if case.trainer == "sequential" else count(*start(case, folder, "cpu"))
    except Exception as error:  # the other rows are still worth having
        print(f"| {title} | {case.trainer} | failed: {error!r:.300} |", flush=True)
        return False
    off = np.abs(cpu.change - other.change).max(), np.abs(cpu.losses - other.losses).max()
    print(
        f"| {title} | {case.trainer} | {cpu.seconds:.3g} | {other.seconds:.3g} "
        f"| {cpu.seconds / other.seconds:.3g} | {off[0]:.0e} | {off[1]:.0e} "
        f"| {f'{counts.operations:,} | {counts.transfers}' if counts else ' | '} |",
        flush=True,
    )
    return bool(max(off) <= SAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu stands in")
    device = parser.parse_args().device
    if device == "cuda" and not (gpus := usable_gpus()).count:
        raise SystemExit(f"{no_gpu(gpus)}. To try the check itself: ARGS='--device cpu'")
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'The CPU'} against "
        f"{torch.get_num_threads()} CPU thread(s), with torch {torch.__version__}: one round of "
        "all the runs.\n\n| Workload | Trainer | CPU, s | Device, s | x CPU | Weights off "
        "| Losses off | Operations | Transfers |\n|" + "---|" * 9
    )
    if differ := [title for title, case in CASES.items() if not check(title, case, device)]:
        raise SystemExit(f"These failed, or differ by more than {SAME:g}: {differ}")


if __name__ == "__main__":
    main()
