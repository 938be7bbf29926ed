"""Refusing a model that is too large, before its weights fill the memory."""

import functools
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.limits import Limit
from fedcmi_flwr.helpers.machine import gib, in_memory, usable_memory

TENSORS = Limit(100_000, "tensors in a model")
SHARE_OF_MEMORY = 0.75  # for one copy of all its tensors, frozen ones too
FEWEST_COPIES = 5  # that a run holds of a trainable weight, shared or personal
_memory = functools.cache(usable_memory)  # a study may build a model for each run


@contextmanager
def building(subject: str, budget: float = math.inf) -> Iterator[None]:
    """Count a model's tensors as it is built, and refuse it once they would not fit.

    A layer registers a weight while that is still empty, and so takes no memory yet.
    The `budget` is for models whose weights are all trained: others freeze theirs only later.
    """
    sizes: dict[int, tuple[weakref.ref[Tensor], int]] = {}
    total = 0

    def forget(key: int, _: object) -> None:
        nonlocal total
        total -= sizes.pop(key)[1]

    def count(_module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        nonlocal total
        if tensor is None or id(tensor) in sizes or not _takes_memory(tensor):
            return
        size = tensor.numel() * tensor.element_size()
        sizes[id(tensor)] = weakref.ref(tensor, functools.partial(forget, id(tensor))), size
        total += size
        TENSORS.check(len(sizes), subject)
        _check_budget(total, subject, budget)
        if total > SHARE_OF_MEMORY * _memory():
            raise InputError(
                f"{subject}: the model's tensors take at least {gib(total)}, and the limit is "
                f"{SHARE_OF_MEMORY:.0%} of this machine's {gib(_memory())}. Use a smaller model."
            )

    try:
        with (
            modules.register_module_parameter_registration_hook(count),
            modules.register_module_buffer_registration_hook(count),
            in_memory(f"{subject}: the model", "Use a smaller one."),
        ):
            yield
    finally:
        sizes.clear()


def check_trainable(model: nn.Module, subject: str, budget: float) -> None:
    """Refuse trainable weights that a run could not hold, before anything copies them."""
    weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    _check_budget(4 * weights, subject, budget)


def _takes_memory(tensor: Tensor) -> bool:
    """Lazy, quantized and sparse tensors do not take what their shape says."""
    is_plain = type(tensor) in (Tensor, nn.Parameter)
    return is_plain and tensor.is_cpu and tensor.layout == torch.strided


def _check_budget(size: int, subject: str, budget: float) -> None:
    if FEWEST_COPIES * size > budget:
        raise InputError(
            f"--memory: one run needs at least {gib(FEWEST_COPIES * size)} for its weights, and "
            f"the budget is {gib(budget)}. Raise it, or train fewer weights ({subject})."
        )
