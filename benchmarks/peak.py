"""How much arithmetic a workload is, and how fast these cores can do arithmetic at all."""

import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.rivals.task import Task

SIDE = 2048


def peak_flops() -> float:
    """In float32 on all the cores: the best of torch's and numpy's large matrix products."""
    square = torch.rand(SIDE, SIDE)

    def seconds(product: Callable[[], object]) -> float:
        start = time.perf_counter()
        product()
        return time.perf_counter() - start

    products = (lambda: square @ square), (lambda: square.numpy() @ square.numpy())
    return 2 * SIDE**3 / min(seconds(product) for product in products for _ in range(5))


def round_flops(folder: Path) -> int:
    """Of the products and convolutions in one round of the plain loop."""
    task, fused = Task(folder), torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # its LSTM, like fused attention, would not be counted
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            task.train(0, 1)
    finally:
        torch.backends.mkldnn.enabled = fused
    return counter.get_total_flops() * sum(task.sizes) // task.sizes[0]
