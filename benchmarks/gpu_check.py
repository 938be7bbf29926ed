"""`make gpu-check`: some rounds of each kind of study on a GPU against the CPU, and a timing."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fedcmi_flwr
from benchmarks.rivals import plain_loop
from benchmarks.rivals.task import Task
from benchmarks.stand_in_gpu import DEVICE, StandInGpu, stand_in_gpu
from benchmarks.workloads import WORKLOADS, Workload, start_rounds, write_study, write_task
from fedcmi_flwr.clients.devices import no_gpu, usable_gpus
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.models.transfers import on_host

ROUNDS = 3
FIGURE_1 = replace(WORKLOADS["mnist-cnn-n100"], clients=50, runs=15, rounds=ROUNDS, lr=0.01)
FIGURE_1_ROUNDS = 45 * 300  # runs x rounds
USERS_CODE = """
import torch
from torch import nn

DEVICE = torch.device("{device}")

def adapted():
    torch.manual_seed(0)  # as if pretrained
    frozen = [nn.Linear(64, 64).requires_grad_(False) for _ in range(8)]
    return nn.Sequential(nn.Linear(64, 64), *frozen, nn.Linear(64, 10)).to(DEVICE)

def train(model, loader, epochs, lr):
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
            optimizer.step()
"""


@dataclass(frozen=True)
class Case:
    workload: str
    keys: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 0.02  # of the change in weights, as a share of its norm
    is_random: bool = False  # whether the device draws other noise, so that only norms compare


# Adam turns the rounding of a gradient that should be 0 into a step, unless eps is well above it.
STEADY = {"optimizer.options": {"eps": 1e-4}}
ADAPTED = {"model.name": "mine.py:adapted", "method.name": "mine.py:train"}
CASES = {
    "digits-mlp": Case("digits-mlp"),
    "mnist-cnn": Case("mnist-cnn-n10"),
    "cifar-cnn": Case("cifar-cnn", {"train.augment": True, "train.epochs": 1}),
    "own-table": Case("own-table", STEADY),
    "own-logistic": Case("own-logistic"),
    "own-transformer": Case("own-transformer", STEADY),
    "own-lenet": Case("own-lenet"),
    "own-lstm": Case("own-lstm"),
    "own-lstm, bfloat16": Case("own-lstm", {"train.precision": "bfloat16"}, tolerance=0.2),
    "private, clipping alone": Case("own-mlp", {"privacy": {"level": "record", "noise": 1e-9}}),
    "private": Case("own-mlp", {"privacy.level": "record"}, tolerance=0.1, is_random=True),
    "scaffold": Case("digits-mlp", {"method.name": "scaffold"}),
    "a global DEVICE, frozen layers": Case("own-function", ADAPTED),
}


@dataclass(frozen=True)
class Played:
    trainer: str
    seconds: float  # of the last round
    waits: int  # in it
    change: np.ndarray  # of the weights over all the rounds, [run, weight]


@contextmanager
def counting_waits(device: str, stand_in: StandInGpu | None) -> Iterator[list[Any]]:
    """Give a list that has an entry for each wait, once the block has ended."""
    before = stand_in.counts.waits if stand_in else 0
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    waits += [None] * (stand_in.counts.waits - before if stand_in else 0)


def play(workload: Workload, keys: dict[str, Any], device: str) -> Played:
    """Train all the runs for some rounds. A round ends by waiting for the device."""
    behind = stand_in_gpu() if device == DEVICE.type else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, behind as stand_in:
        write_study(workload, folder := Path(scratch))
        (folder / "mine.py").write_text(USERS_CODE.format(device=device))
        files = {k: str(folder / v) for k, v in keys.items() if str(v).startswith("mine.py")}
        rounds = start_rounds(folder, keys | files, "cpu" if device == "cpu" else "cuda")
        first = np.stack([run.state.weights for run in rounds.stack])
        for round_ in range(1, ROUNDS + 1):
            start = time.perf_counter()
            with counting_waits(device, stand_in) as waits:
                rounds.train(round_)
        taken = time.perf_counter() - start
        if len(rounds.active) < len(rounds.stack):
            raise FloatingPointError("it overflowed")
        last = np.stack([on_host(run.state.weights) for run in rounds.stack])
    return Played(rounds.stack[0].setup.trainer, taken, len(waits), last - first)


def check(title: str, case: Case, device: str) -> bool:
    """Print a case's row, and return whether the device agreed."""
    workload = replace(WORKLOADS[case.workload], runs=2, rounds=ROUNDS)
    if device == DEVICE.type and not workload.is_uneven:  # the stand-in is slow
        workload = replace(workload, clients=2, samples=10, epochs=2)
    try:
        cpu, other = (play(workload, case.keys, name) for name in ("cpu", device))
    except Exception as error:  # the other rows are still worth having
        print(f"| {title} | failed: {error!r:.300} |", flush=True)
        return False
    norm = np.linalg.norm
    off = norm(other.change - cpu.change) / norm(cpu.change)
    if case.is_random:
        off = abs(norm(other.change) / norm(cpu.change) - 1)
    print(
        f"| {title} | {other.trainer} | {cpu.seconds:.3g} | {other.seconds:.3g} "
        f"| {off:.0e} | {other.waits} |",
        flush=True,
    )
    return bool(off <= case.tolerance)


def check_actors(fraction: float) -> bool:
    """Return whether actors that share a GPU store the CPU's losses."""
    with tempfile.TemporaryDirectory() as scratch:
        write_study(replace(WORKLOADS["digits-mlp"], runs=10, rounds=ROUNDS), Path(scratch))
        options: dict[str, Any] = {
            "cpu": {"engine": "local", "device": "cpu"},
            "gpu": {"gpus_per_client": fraction},
        }
        losses = []
        for name, given in options.items():
            out = Path(scratch, name)
            fedcmi_flwr.run(Path(scratch, "study.toml"), out=out, report=False, quiet=True, **given)
            losses.append([run.losses["cross_entropy"] for run in Ledger(out).runs(0)])
    off = np.abs(np.subtract(*losses)).max()
    print(f"With {fraction} of a GPU for each actor, the losses are off by {off:.0e}.", flush=True)
    return bool(off <= 1e-3)


def time_figure_1(workload: Workload, device: str) -> None:
    """Time a round of one point of the paper's Figure 1, on generated images."""
    ours = play(workload, {}, device).seconds / workload.runs
    with tempfile.TemporaryDirectory() as scratch:
        write_study(workload, Path(scratch))
        write_task(Path(scratch), trains=False)
        plain_loop.train(task := Task(scratch, "cuda" if device == "cuda" else "cpu"))
    loop = task.stamps[-1] - task.stamps[-2]
    print(
        f"Figure 1 at K = {workload.clients} and n = {workload.samples}: a run's round takes "
        f"{ours:.3g} s, and {loop:.3g} s in a plain loop. Multiplied out to the paper's runs and "
        f"rounds, that is {ours * FIGURE_1_ROUNDS / 3600:.2g} hours against "
        f"{loop * FIGURE_1_ROUNDS / 3600:.2g}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stand-in", action="store_true", help="try the check without a GPU")
    device = DEVICE.type if parser.parse_args().stand_in else "cuda"
    if device == "cuda" and not (gpus := usable_gpus()).count:
        raise SystemExit(f"{no_gpu(gpus)}. To try the check itself: ARGS=--stand-in")
    name = torch.cuda.get_device_name() if device == "cuda" else "A stand-in, whose times are void,"
    print(
        f"{name} against {torch.get_num_threads()} CPU thread(s), with torch {torch.__version__}: "
        f"{ROUNDS} rounds of two runs.\n\n| Case | Trainer | CPU, s a round | Device, s a round "
        "| Change in weights off by | Waits a round |\n|" + "---|" * 6
    )
    differ = [title for title, case in CASES.items() if not check(title, case, device)]
    print()
    if device == "cuda":
        differ += [f"{share} of a GPU" for share in (0.2, 0.33) if not check_actors(share)]
    small = replace(FIGURE_1, clients=2, samples=10, runs=2)
    time_figure_1(FIGURE_1 if device == "cuda" else small, device)
    if differ:
        raise SystemExit(f"These failed, or differ from the CPU: {differ}")


if __name__ == "__main__":
    main()
