"""Which trainer a point gets. It follows from the study, data and device, never from a timing."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedcmi_flwr.clients.augment import is_augmented
from fedcmi_flwr.clients.batches import batch_size
from fedcmi_flwr.clients.checks import mixing_layer
from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.clients.methods.private import UNBATCHED
from fedcmi_flwr.clients.trainers.group import Cache, Group, Part
from fedcmi_flwr.clients.trainers.rewrites import WithoutDropout
from fedcmi_flwr.clients.trainers.sequential import SequentialTrainer
from fedcmi_flwr.clients.trainers.vectorized import FUSED, VectorizedTrainer
from fedcmi_flwr.errors import explain
from fedcmi_flwr.helpers.machine import gib
from fedcmi_flwr.models.snapshot import Snapshot
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import KEYS, OptimizerKeys, Study
from fedcmi_flwr.wire.requests import Request, Setup

# The training keys that each fast trainer implements. So it declines any that is added later.
BATCHED_KEYS = {
    *("model.name", "model.hidden", "train.rounds", "train.epochs", "train.batch_size"),
    *("train.lr", "train.lr_decay", "train.lr_decay_every", "train.fraction", "train.alone"),
    *("train.centralized", "train.augment", "train.precision", "train.diverged_above"),
}
VECTORIZED_KEYS = {
    *BATCHED_KEYS,
    *("model.options", "model.losses", "optimizer.name", "optimizer.options", "train.clip"),
}
# These treat each value by itself, so one of them can step all the tasks. Adafactor would not.
ELEMENTWISE = (
    *FUSED,
    *("adadelta", "adagrad", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop"),
)
# vmap saves Python's time for each step. Past these, arithmetic and memory traffic outweigh that.
MOST_WEIGHTS = 100_000
MOST_LAYER_BYTES = 768 * 2**10  # a batch's activations, for the average layer
MOST_PRODUCTS = 5 * 10**6  # a batch's records times the weights
MOST_PRIVATE_PRODUCTS = 500_000  # there, each is a value in memory
MOST_PADDED_PRODUCTS = 50_000  # against the batched trainer, which needs a group for each size
# A GPU idles on one client's step, so there the limit is that several tasks fit its memory.
MOST_GPU_BYTES = 2**30


@dataclass(frozen=True)
class Choice:
    reasons: dict[str, str | None]  # why each trainer is not used, if so, the fastest first
    pads: bool = False  # see `Trainer.pads`
    is_slower: bool = False  # whether the vectorized trainer declines only for this device's speed

    @property
    def trainer(self) -> str:
        return next(name for name, why in self.reasons.items() if why is None)

    @property
    def declined(self) -> list[str]:
        """Each faster trainer, with why it is not used."""
        faster = list(self.reasons)[: list(self.reasons).index(self.trainer)]
        return [f"{name}: {self.reasons[name]}" for name in faster]

    def why_not(self, name: str) -> str | None:
        """Return why a ledger that began with a trainer, on any device, cannot go on with it."""
        if name == "vectorized" and self.is_slower:
            return None
        return self.reasons.get(name, "this fedcmi has no such trainer")

    def kept_to(self, name: str) -> "Choice":
        """Choose the trainer that a ledger began with, unless that declines."""
        if self.why_not(name):
            return self
        others = {key: why or f"the ledger began with {name}" for key, why in self.reasons.items()}
        return Choice(others | {name: None}, self.pads and name == "vectorized")


def choose(context: Context, sizes: Rows, *, on_gpu: bool) -> Choice:
    """Choose the fastest trainer that is right for a point whose tasks have these sizes."""
    batch = batch_size(context.study.train, int(np.median(sizes)))
    batched = batched_declines(context)
    unable = next(_vectorized_declines(context), None)
    slower = None if unable else _why_slower(context, batch, on_gpu=on_gpu)
    vectorized = unable or slower
    is_uneven = bool(sizes.min() < sizes.max())
    pads = is_uneven and not vectorized and context.study.privacy.level != "record"
    if not batched:  # all of it is ours, and tested
        pads = pads and (on_gpu or batch * len(context.model.weights) <= MOST_PADDED_PRODUCTS)
        batched = "on uneven clients, this model is faster with padding" if pads else None
    elif not vectorized:
        pads = pads and not check_vmap(context, pads=True)
        vectorized = None if pads else check_vmap(context, pads=False)
    reasons = {"batched": batched, "vectorized": vectorized, "sequential": None}
    return Choice(reasons, pads, is_slower=bool(slower))


def batched_declines(context: Context) -> str | None:
    """Return why the batched trainer cannot train this point, or None."""
    study, schema = context.study, context.records.schema
    if study.model.name not in ("linear", "mlp", "mnist-cnn", "cifar-cnn"):
        return "it is for the built-in dense and convolutional models"
    if schema.task not in ("classes", "regression") or schema.more:
        return "it is for classes or regression on one array"
    if study.privacy.level == "record":
        return "it has no gradients of single records"
    return next(_unimplemented(study, BATCHED_KEYS), None)


def _unimplemented(study: Study, implemented: Collection[str]) -> Iterator[str]:
    for name, key in KEYS.items():
        shapes_training = name.startswith(
            ("model.", "optimizer.", "method.", "train.", "data.transform")
        )
        if shapes_training and name not in implemented and study.value(name) != key.default:
            yield f"it does not implement {name}"


def _vectorized_declines(context: Context) -> Iterator[str]:
    """Yield why the vectorized trainer cannot train this point."""
    study, module = context.study, context.model.module
    yield from _unimplemented(study, VECTORIZED_KEYS)
    if study.optimizer.name.lower() not in ELEMENTWISE:
        yield "it is for those of torch's optimizers that treat each weight by itself"
    if study.autocasts or is_augmented(study):
        yield "it implements neither bfloat16 nor augmentation"
    if any(part.requires_grad and part.dtype != torch.float32 for part in module.parameters()):
        yield "it is for weights in float32"
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase | torch.jit.ScriptModule):
            yield f"vmap cannot batch {type(layer).__name__}"


def _why_slower(context: Context, batch: int, *, on_gpu: bool) -> str | None:
    """Return why the vectorized trainer would be no faster than the sequential one, or None."""
    module, weights = context.model.module, len(context.model.weights)
    record_bytes = context.measure_record_bytes()
    if on_gpu:
        size = VectorizedTrainer(context, Cache(0)).task_bytes(batch, record_bytes, each=False)
        return f"one client's step takes {gib(size)}" if size > MOST_GPU_BYTES else None
    if weights > MOST_WEIGHTS:
        return f"on a CPU it gains nothing above {MOST_WEIGHTS:,} weights"
    if any(isinstance(layer, nn.modules.conv._ConvNd) for layer in module.modules()):
        with context.model.borrowed(), context.model.task(), WithoutDropout() as mode:
            context.objective(module.eval(), context.records.head(2))
        if functional.max_pool2d not in mode.called:
            return "on a CPU it gains nothing for convolutions without max-pooling in 2D"
    layers = sum(not any(layer.children()) for layer in module.modules())
    most = MOST_PRIVATE_PRODUCTS if context.study.privacy.level == "record" else MOST_PRODUCTS
    if batch * weights > most or batch * record_bytes > layers * MOST_LAYER_BYTES:
        return f"on a CPU it gains nothing on batches of {batch:,} records with this model"
    return None


def check_vmap(context: Context, *, pads: bool) -> str | None:
    """Return why vmap cannot train this model correctly, or None."""
    # Two runs, away from the start, where a layer of zeros would hide all that is before it.
    weights, trained = context.model.weights.repeat(2, 1), context.model.layout.optimized_size
    noise = torch.randn(2, trained, generator=torch.Generator().manual_seed(0))
    weights[:, :trained] += 0.03 * noise.to(context.device)
    try:
        with context.model.borrowed():
            obstacle = next(_obstacles(context, weights[0], pads=pads), None)
            return obstacle or _compare_with_sequential(context, weights, pads=pads)
    except Exception as error:  # whatever it is, the sequential trainer did not raise it
        return f"vmap fails on this model: {explain(error).splitlines()[0]:.160}"


def _obstacles(context: Context, weights: Tensor, *, pads: bool) -> Iterator[str]:
    """Yield what would spoil a whole study, though a few steps need not show it."""
    for training in True, False:
        with context.model.task(weights) as module:
            # Only training may move shared tensors, and private training may not.
            may_move = training and context.study.privacy.level != "record"
            module.train(training)
            moving = context.model.layout.tensors(module, "shared") if may_move else []
            before = Snapshot(module, but_not_values_of=[*module.parameters(), *moving])
            generators, mode = before.generator_states(), WithoutDropout()
            with mode if training else nullcontext():
                context.objective(module, context.records.head(14))
            if before.generator_states() != generators:
                yield "the model draws noise, other than dropout in training"
            if before.has_changed(except_for=moving):
                yield "the model keeps something from one call to the next"
            hooks = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
            parts = [*module.modules(), *module.parameters()]
            has_hooks = any(getattr(part, name, None) for part in parts for name in hooks)
            if has_hooks or Tensor.register_hook in mode.called:
                yield "the model has hooks on its gradients"
        if pads or not training:
            with WithoutDropout() if training else nullcontext():
                layer = mixing_layer(context, weights, training=training, strict=True)
            if layer:
                yield f"what {layer} gives for a record depends on the rest of its batch"


def _compare_with_sequential(context: Context, weights: Tensor, *, pads: bool) -> str | None:
    """Compare two steps of plain SGD, which show the gradients. Adam would magnify rounding."""
    study = context.study.changed(
        train={"epochs": 2, "batch_size": "full", "lr": 0.01, "clip": None},
        optimizer=OptimizerKeys().model_dump(),
        privacy={"noise": 0.0},
    )
    plain, parts = replace(context, study=study), []
    plain.method = context.method
    for run, start in enumerate(weights.cpu().numpy()):
        request = Request(0, run, 1, [0, 1], Setup(""), {"weights": start}, reduce="each")
        first, second = np.arange(14 * run, 14 * run + 14).reshape(2, 7) % len(context.records)
        parts.append(Part(request, np.arange(2), [first[:5] if pads else first, second]))
    group, fast = Group(parts), VectorizedTrainer(plain, Cache(0), pads)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", UNBATCHED)
        fast(group)  # with its dropout, which must run too
    fast.drops = False
    stacked = torch.vstack([*fast(group).updates])
    with WithoutDropout():
        true = torch.vstack([*SequentialTrainer(plain, Cache(0))(group).updates])

    split = context.model.layout.split
    changes, starts = split(true), split(weights.repeat(2, 1))
    for name, error in split(stacked - true).items():
        # Rounding leaves a little in each weight, and in a gradient that should be 0.
        if not error.norm() <= 1e-4 * changes[name].norm() + 3e-7 * starts[name].norm() + 1e-8:
            return f"it would train `{name}` otherwise than plain autograd does"
    return None
