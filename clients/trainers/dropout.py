"""Dropout whose mask is a function of the task, the call and the position, on any device."""

import math

import torch
from torch import Tensor

_GOLDEN, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def scrambled(counters: Tensor) -> Tensor:
    """Make random int32 from distinct int64, by SplitMix64 (Steele et al. 2014)."""
    bits = counters * _GOLDEN
    for shift, factor in (30, _FIRST), (27, _SECOND):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return (bits >> 32).int()


def dropped(
    x: Tensor, probability: float, key: Tensor, call: int, axes: int | None = None
) -> Tensor:
    """Apply dropout with one task's mask.

    All tasks share one random number for each position, and each multiplies it by its own odd
    `key`. That is a bijection of 32 bits, so one product gives a task numbers as good.

    Args:
        axes: How many leading axes the mask varies along. By default, all.
    """
    if probability == 1:
        return x * 0
    shape = [size if axes is None or axis < axes else 1 for axis, size in enumerate(x.shape)]
    first = (call + 1) << 32
    shared = scrambled(torch.arange(first, first + math.prod(shape), device=x.device))
    kept = shared.view(shape) * key >= int(probability * 2**32) - 2**31
    return x * kept.to(x.dtype).mul_(1 / (1 - probability))
