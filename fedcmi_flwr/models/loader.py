"""Builds a study's model, with weights that depend on nothing but a seed."""

import functools
import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.helpers.machine import gib, in_memory, usable_memory
from fedcmi_flwr.models import builtin
from fedcmi_flwr.models.arguments import call_factory, call_model
from fedcmi_flwr.models.fingerprint import one_thread
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.study.seeds import Purpose, integer

MOST_TENSORS = 100_000
SHARE_OF_MEMORY = 0.75  # for one copy of all a model's tensors, frozen ones too
FEWEST_COPIES = 5  # that a run holds of a trainable weight
_memory = functools.cache(usable_memory)  # a study may build a model for each run


def model_key(study: Study, schema: Schema) -> str:
    """Return a key that is equal for points that build the same models."""
    return f"{study.seed} {study.model} {schema}"


def build_model(
    study: Study, schema: Schema, code: Mapping[str, Code], draw: int = 0, budget: float = math.inf
) -> nn.Module:
    """Build the untrained model of a draw. Runs that share a draw start from the same weights.

    It is refused if a run could not hold it in the `budget` of bytes.
    """
    name, seed = study.model.name, integer(study.seed, Purpose.WEIGHTS, draw)
    if not is_reference(name):
        with seeded(seed), building("model.name or model.hidden", budget):
            return builtin.build(study.model, schema)
    build = load(name, code, "model.name")
    sizes = f"input_shape = {schema.input_shape} and outputs = {schema.outputs}"
    failed = f"model.name: {name} failed for {sizes}"
    gpu = torch.device("cuda") if torch.cuda.is_available() else None  # it may build layers there
    with blaming(failed), seeded(seed, gpu), one_thread(), building("model.name"):
        model = call_factory(build, schema, study.model.options)
        if not isinstance(model, nn.Module):
            raise InputError(
                f"model.name: {name} returned {type(model).__name__}, not an nn.Module"
            )
        if schema.dtype == "uint8" and not schema.pixels:  # which an embedding would reject as ids
            for layer in (layer for layer in model.modules() if type(layer) is nn.Embedding):
                layer.register_forward_pre_hook(lambda _, args: tuple(ids.long() for ids in args))
        # Lazy layers only make their weights on first use.
        if any(nn.parameter.is_lazy(tensor) for tensor in model.state_dict().values()):
            records = Records.made_up(schema, 2).to(next(model.parameters()).device)
            with torch.no_grad():
                call_model(model.eval(), records.head(2), schema)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    _check_budget(4 * trainable, "model.name", budget)
    return model


@contextmanager
def building(subject: str, budget: float = math.inf) -> Iterator[None]:
    """Count a model's tensors as it is built, and refuse it once they would not fit.

    A layer registers a weight while that is still empty, and so takes no memory yet.
    The `budget` is for models whose weights are all trained: others freeze theirs only later.
    """
    alive: dict[int, weakref.ref[Tensor]] = {}
    total = 0

    def forget(key: int, size: int, _: object) -> None:
        nonlocal total
        total -= size
        del alive[key]

    def count(_module: nn.Module, _name: str, tensor: Tensor | None) -> None:
        nonlocal total
        # Lazy, quantized and sparse tensors do not take what their shape says.
        if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or id(tensor) in alive:
            return
        size = tensor.nbytes if tensor.is_cpu and tensor.layout == torch.strided else 0
        alive[id(tensor)] = weakref.ref(tensor, functools.partial(forget, id(tensor), size))
        total += size
        _check_budget(total, subject, budget)
        if total > SHARE_OF_MEMORY * _memory() or len(alive) > MOST_TENSORS:
            raise InputError(
                f"{subject}: the model may have at most {MOST_TENSORS:,} tensors, in "
                f"{SHARE_OF_MEMORY:.0%} of this machine's {gib(_memory())}. It has at least "
                f"{len(alive):,}, in {gib(total)}. Use a smaller model."
            )

    with (
        modules.register_module_parameter_registration_hook(count),
        modules.register_module_buffer_registration_hook(count),
        in_memory(f"{subject}: the model", "Use a smaller one."),
    ):
        yield


def _check_budget(size: int, subject: str, budget: float) -> None:
    if FEWEST_COPIES * size > budget:
        raise InputError(
            f"--memory: one run needs at least {gib(FEWEST_COPIES * size)} for its weights, and "
            f"the budget is {gib(budget)}. Raise it, or train fewer weights ({subject})."
        )
