"""Counting what a round asks of a device, on the meta device, which needs no GPU."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedcmi_flwr.clients.node import Node
from fedcmi_flwr.strategies.stack import StackedRun

aten = torch.ops.aten


@dataclass
class Counts:
    operations: int = 0  # on the device, views aside
    transfers: int = 0  # to or from it, each of which waits for all the work before


class _Counting(TorchDispatchMode):
    """The meta device holds no values, so whatever is read from it is 1."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [own for own in tree_leaves((args, kwargs)) if isinstance(own, Tensor)]
        if given and given[0].is_meta:
            if func in (aten._local_scalar_dense.default, aten.allclose.default):
                self.counts.transfers += 1
                return True
            if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                self.counts.transfers += 1
                return torch.ones(given[0].shape, dtype=kwargs.get("dtype", given[0].dtype))
        found = func(*args, **kwargs)
        tensors = given + [own for own in tree_leaves(found) if isinstance(own, Tensor)]
        if any(own.is_meta for own in tensors):
            from_host = any(not own.is_meta and own.ndim for own in given)
            if from_host or func is aten.lift_fresh.default:
                self.counts.transfers += 1
            elif not func.is_view:
                self.counts.operations += 1
        return found


def count(node: Node, runs: list[StackedRun], *, training: bool = True) -> Counts:
    """A new node's second round, or its second evaluation: the first also uploads the data."""
    node.device, requests = torch.device("meta"), []
    for run in runs:
        requests += run.training_requests(1) if training else run.evaluation_requests(1)
    # The meta device has no autocast, not even one that is switched off.
    with _Counting() as mode, mock.patch("torch.autocast", return_value=nullcontext()):
        for _ in range(2):
            mode.counts = Counts()
            node.reply(requests, training=training)
    return mode.counts
