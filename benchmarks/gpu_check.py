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


def case(title: str, trainer: str, keys: dict[str, Any] | None = None, **sizes: int) -> Case:
    return Case(replace(WORKLOADS[title], **sizes), trainer, keys or {})


PRIVATE = {"privacy.level": "record"}
# Adam turns the rounding of a gradient that should be 0 into a step, unless eps is well above it.
STEADY = {"optimizer.options": {"eps": 1e-4}}
CASES = {
    "digits-mlp": case("digits-mlp", "batched"),
    "mnist-mlp": case("mnist-mlp", "batched", runs=4),
    "mnist-cnn": case("mnist-cnn-n10", "batched", clients=10),
    "cifar-cnn": case("cifar-cnn", "batched", {"train.augment": True}, epochs=1),
    "own-table": case("own-table", "vectorized", STEADY),
    "own-mlp": case("own-mlp", "vectorized"),
    "own-mlp, private": case("own-mlp", "vectorized", PRIVATE, runs=4),
    "own-transformer": case("own-transformer", "vectorized", STEADY, runs=4),
    "own-logistic": case("own-logistic", "vectorized"),
    # A plan would decline this one. Beside the next, it shows whether a GPU should not.
    "own-lenet, forced": case("own-lenet", "vectorized"),
    "own-lenet": case("own-lenet", "sequential"),
    "own-lstm": case("own-lstm", "sequential"),
    "own-function": case("own-function", "sequential", runs=2),
}


@dataclass(frozen=True)
class Round:
    seconds: float
    change: np.ndarray  # of the weights, [run, weight]
    losses: np.ndarray


def start(own: Case, folder: Path, device: str) -> tuple[Node, list[StackedRun]]:
    job = make_job(
        read_study(folder / "study.toml", own.keys), None, make_options(device=device), {}
    )
    plan = plan_simulation(job, catalog := Catalog(), lambda event: None)
    runs = start_stack(plan.points, [(0, run) for run in range(own.workload.runs)], job.code)
    for run in runs:
        run.setup = replace(run.setup, trainer=own.trainer)
    return Node(job, catalog), runs


def play(node: Node, runs: list[StackedRun]) -> Round:
    """The faster of two first rounds, after one to warm up. Its reply waits for the device."""
    seats = [np.flatnonzero(run.assignment.takes_part).tolist() for run in runs]
    requests = [
        run.request(Task(own, run.state.weights), 1) for run, own in zip(runs, seats, strict=True)
    ]
    stamps = []
    for _ in range(3):
        replies = node.reply(requests, training=True)
        stamps.append(time.perf_counter())
    scored = node.reply(requests, training=False)
    if not all(reply.finite for reply in (*replies, *scored)):
        raise FloatingPointError("it overflowed")
    sizes = np.array(
        [run.assignment.trained[own].sum() for run, own in zip(runs, seats, strict=True)]
    )
    return Round(
        np.diff(stamps).min(),
        np.concatenate([reply.arrays["update"] for reply in replies]) / sizes[:, None],
        np.concatenate([reply.arrays["loss.cross_entropy"] for reply in scored]),
    )


def check(title: str, own: Case, device: str) -> bool:
    """Print a case's row, and give whether the device agreed."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            write_study(own.workload, folder := Path(scratch))
            cpu, other = (play(*start(own, folder, name)) for name in ("cpu", device))
            # One task at a time, the meta device would take longer than all the rest.
            counts = None if own.trainer == "sequential" else count(*start(own, folder, "cpu"))
    except Exception as error:  # the other rows are still worth having
        print(f"| {title} | {own.trainer} | failed: {error!r:.300} |", flush=True)
        return False
    off = np.abs(cpu.change - other.change).max(), np.abs(cpu.losses - other.losses).max()
    print(
        f"| {title} | {own.trainer} | {cpu.seconds:.3g} | {other.seconds:.3g} "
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
    if differ := [title for title, own in CASES.items() if not check(title, own, device)]:
        raise SystemExit(f"These failed, or differ by more than {SAME:g}: {differ}")


if __name__ == "__main__":
    main()
