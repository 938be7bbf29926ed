"""Whether there is a GPU that works, and the settings under which torch uses it and the cores."""

import functools
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.machine import usable_cores
from fedcmi_flwr.study.job import Options

# Of a GPU's share, what is left after the data, the allocator's slack and cuDNN's work space.
GPU_HEADROOM = 0.5


@dataclass(frozen=True)
class Gpus:
    count: int
    fault: str = ""  # why those that the machine lists cannot be used

    @property
    def device(self) -> torch.device:
        return torch.device("cuda:0" if self.count else "cpu")


@functools.cache
def usable_gpus() -> Gpus:
    """Count them by running a kernel, since a driver that is too old still lists its GPUs."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if count := torch.cuda.device_count():
                torch.ones(2, device="cuda").add(1).tolist()
    except (RuntimeError, AssertionError) as error:  # the second from a torch without CUDA
        return Gpus(0, str(error).strip().partition("\n")[0])
    return Gpus(count)


def gpus_for(options: Options) -> Gpus:
    """Return those that a job uses here, which may be none unless its options ask for one."""
    gpus = Gpus(0) if options.device == "cpu" else usable_gpus()
    if options.device == "cuda" and not gpus.count:
        raise InputError(f"a GPU was asked for, and {no_gpu(gpus)}. Use --device cpu.")
    return gpus


def no_gpu(gpus: Gpus) -> str:
    """Say why there is no GPU to use."""
    if gpus.fault:
        return f"torch cannot use the GPU here ({gpus.fault})"
    return "torch finds no GPU here"


def claim_gpu(fraction: float) -> int:
    """Hold this process to its fraction, which Ray only counts, and give its budget in bytes."""
    if fraction < 1:
        torch.cuda.set_per_process_memory_fraction(fraction)
    free, total = torch.cuda.mem_get_info()
    usable = min(free + torch.cuda.memory_reserved(), total * fraction)
    # In coarse steps, since the size of a group shows in a round's last bit.
    return int(2 ** (math.floor(4 * math.log2(usable)) / 4) * GPU_HEADROOM)


@contextmanager
def within_cores() -> Iterator[None]:
    """Hold torch to a container's quota, where it would start a thread for each host core."""
    threads = torch.get_num_threads()
    with ExitStack() as undo:
        if threads > 1 and threads > (cores := usable_cores()):
            torch.set_num_threads(cores)
            undo.callback(torch.set_num_threads, threads)
        yield


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Keep cuDNN from rounding to 10 bits and from differing between runs, for a while."""
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        # Since torch 2.9, TF32 may be set by operation, and then the older switch cannot be read.
        for operation in getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None):
            if operation is not None:
                undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        for name, value in {"allow_tf32": False, "deterministic": True, "benchmark": False}.items():
            before = True
            with suppress(RuntimeError):
                before = getattr(cudnn, name)
            undo.callback(setattr, cudnn, name, before)
            setattr(cudnn, name, value)
        yield
