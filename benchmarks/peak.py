"""How much arithmetic a workload is, and how fast these cores can do arithmetic at all."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.rivals.task import Task
from fedcmi_flwr.clients.trainers.layers import product

SIDE = 2048


def peak_flops() -> float:
    """In float32 on all the cores: the best large product, of torch's, oneDNN's and numpy's."""
    square = torch.rand(1, SIDE, SIDE)

    def seconds(multiply: Callable[[Any, Any], object], own: Any) -> float:
        start = time.perf_counter()
        multiply(own, own)
        return time.perf_counter() - start

    ways = [(torch.bmm, square), (product, square), (np.matmul, square.numpy())]
    return 2 * SIDE**3 / min(seconds(*way) for way in ways for _ in range(5))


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
