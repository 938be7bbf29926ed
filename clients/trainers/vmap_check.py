"""Checks that `vmap` trains a user's model as the sequential trainer does."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.private import UNBATCHED
from fedcmi_flwr.clients.model import NodeModel
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.clients.sizing import Cache
from fedcmi_flwr.clients.trainers.group import Group
from fedcmi_flwr.clients.trainers.rewrites import WithoutDropout
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer
from fedcmi_flwr.clients.trainers.vectorized import VectorizedTrainer
from fedcmi_flwr.errors import explain
from fedcmi_flwr.models.objective import Objective
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.models.snapshot import Snapshot
from fedcmi_flwr.study.keys import OptimizerKeys, Study
from fedcmi_flwr.wire.requests import Request, Setup

RECORDS = 7  # of a task


def check_vmap(
    kind: type[VectorizedTrainer], study: Study, model: NodeModel, recipe: Recipe, records: Records
) -> str | None:
    """Return why vmap cannot train this model correctly, or None."""
    # Two runs, away from the start, where a layer of zeros would hide all that is before it.
    weights, size = model.built["shared"].repeat(2, 1), model.layout.size("shared")
    trained = model.layout.optimized_size
    noise = torch.randn(2, size, generator=torch.Generator().manual_seed(0))
    weights[:, :trained] += 0.03 * noise[:, :trained]
    try:
        with model.borrowed():
            obstacle = next(
                _obstacles(kind, study, model, recipe.objective, records, weights[0]), None
            )
            return obstacle or _compare_with_sequential(
                kind, study, model, recipe, records, weights
            )
    except Exception as error:  # whatever it is, the sequential trainer did not raise it
        return f"vmap fails on this model: {explain(error).splitlines()[0]:.160}"


def _obstacles(
    kind: type[VectorizedTrainer],
    study: Study,
    model: NodeModel,
    objective: Objective,
    records: Records,
    weights: Tensor,
) -> Iterator[str]:
    """Yield what would spoil a whole study, though a few steps need not show it."""
    rows = np.arange(min(len(records), 2 * RECORDS))
    for training in True, False:
        with model.task(weights, None, 0) as module:
            # Only training may move shared tensors, and private training may not.
            may_move = training and study.privacy.level != "record"
            module.train(training)
            moving = model.layout.tensors(module, "shared") if may_move else []
            before = Snapshot(module, but_not_values_of=[*module.parameters(), *moving])
            generators = before.generator_states()
            mode = WithoutDropout()
            with mode if training else nullcontext():
                objective(module, records.take(rows))
            if before.generator_states() != generators:
                yield "the model draws noise, other than dropout in training"
            if before.has_changed(except_for=moving):
                yield "the model keeps something from one call to the next"
            if _has_hooks(module) or Tensor.register_hook in mode.called:
                yield "the model has hooks on its gradients"
            if (kind.pads or not training) and _mixes(module, objective, records, rows):
                yield "a record's loss depends on the rest of its batch"


def _has_hooks(module: torch.nn.Module) -> bool:
    return any(
        part._backward_hooks or part._backward_pre_hooks for part in module.modules()
    ) or any(
        part._backward_hooks or part._post_accumulate_grad_hooks for part in module.parameters()
    )


@torch.no_grad()
def _mixes(
    module: torch.nn.Module, objective: Objective, records: Records, rows: np.ndarray
) -> bool:
    def losses(rows: np.ndarray) -> Tensor:
        with WithoutDropout() if module.training else nullcontext():
            by_name = objective(module, records.take(rows)).values()
        return torch.cat([values.float().reshape(len(rows), -1) for values in by_name], dim=1)

    among = losses(rows)
    for row in rows[:: max(1, len(rows) // 4)]:
        # In a batch of the same shape, even the rounding is the same.
        same = losses(np.full_like(rows, row))[row], among[row]
        fewer = losses(np.array([row, row]))[0], among[row]
        if not (torch.allclose(*same, 1e-6, 0) and torch.allclose(*fewer, 1e-4, 1e-5)):
            return True
    return False


def _compare_with_sequential(
    kind: type[VectorizedTrainer],
    study: Study,
    model: NodeModel,
    recipe: Recipe,
    records: Records,
    weights: Tensor,
) -> str | None:
    """Compare two steps of plain SGD, which show the gradients. Adam would magnify rounding."""
    plain = study.changed(
        train={"epochs": 2, "batch_size": "full", "lr": 0.01, "clip": None},
        optimizer=OptimizerKeys().model_dump(),
        privacy={"noise": 0.0},
    )
    recipe = Recipe(recipe.objective, None, recipe.method, None)
    sizes = [RECORDS - 2 * kind.pads, RECORDS] * 2
    tasks = np.split(np.arange(sum(sizes)) % len(records), np.cumsum(sizes)[:-1])
    requests = [Request(0, run, 1, [0, 1], Setup(""), {}, reduce="each") for run in (0, 1)]
    group = Group(requests, weights, np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), tasks)

    fast = kind(plain, model, recipe, records, Cache(0))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", UNBATCHED)
        fast(group)  # with its dropout, which must run too
    fast.drops = False
    stacked = fast(group).update
    with WithoutDropout():
        true = SequentialTrainer(plain, model, recipe, records, Cache(0))(group).update

    names, lengths = model.layout.names("shared"), model.layout.sizes("shared")
    parts = (
        updates.split(lengths, dim=1) for updates in (stacked - true, true, weights[group.runs])
    )
    for name, error, change, start in zip(names, *parts, strict=True):
        # Rounding leaves a little in each weight, and in a gradient that should be 0.
        if not error.norm() <= 1e-4 * change.norm() + 3e-7 * start.norm() + 1e-8:
            return f"it would train `{name}` otherwise than plain autograd does"
    return None
