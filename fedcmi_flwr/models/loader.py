"""Builds a study's model, with weights that depend on nothing but a seed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, explain
from fedcmi_flwr.models import builtin
from fedcmi_flwr.study.code import Code, factory, is_reference
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.study.seeds import Purpose, integer


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generator, which layers draw from, and put it back afterwards."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def build_model(study: Study, schema: Schema, code: dict[str, Code], draw: int = 0) -> nn.Module:
    """The untrained model of a draw. Runs that share a draw start from the same weights."""
    name, shape = study.model.name, schema.input_shape
    build = factory(name, code.get(name), "model.name") if is_reference(name) else None
    with seeded(integer(study.seed, Purpose.WEIGHTS, draw)):
        if build is None:
            if study.model.options:
                raise InputError(f"model.options is for your own model, and {name} is built in")
            return builtin.build(study.model, shape, schema.outputs)
        try:
            model = build(shape, schema.outputs, **study.model.options)
            if isinstance(model, nn.Module):
                _materialize(model, shape)
        except Exception as error:
            raise InputError(
                f"model.name: {name} failed for input_shape = {shape} and "
                f"outputs = {schema.outputs}: {explain(error)}"
            ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model.name: {name} returned {type(model).__name__}, not an nn.Module")
    return model


def _materialize(model: nn.Module, shape: tuple[int, ...]) -> None:
    """Give lazy layers their weights, which they only make on first use."""
    if any(nn.parameter.is_lazy(tensor) for tensor in model.state_dict().values()):
        with torch.no_grad():
            model.eval()(torch.zeros(2, *shape))
