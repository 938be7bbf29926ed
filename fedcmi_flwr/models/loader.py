"""Builds a study's model, with weights that depend on nothing but a seed."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.models import builtin
from fedcmi_flwr.models.arguments import call_factory, call_model
from fedcmi_flwr.models.fingerprint import one_thread
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.models.size import building, check_trainable
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference
from fedcmi_flwr.study.seeds import Purpose, integer


def model_key(study: Study, schema: Schema) -> str:
    """Equal for points that build the same models, of which a node then needs one copy."""
    return f"{study.seed} {study.model} {schema}"


def build_model(
    study: Study, schema: Schema, code: Mapping[str, Code], draw: int = 0, budget: float = math.inf
) -> nn.Module:
    """The untrained model of a draw. Runs that share a draw start from the same weights.

    It is refused if a run could not hold it in the `budget` of bytes.
    """
    name, seed = study.model.name, integer(study.seed, Purpose.WEIGHTS, draw)
    if not is_reference(name):
        with seeded(seed), building("model.name or model.hidden", budget):
            return builtin.build(study.model, schema)
    build = load(name, code, "model.name")
    sizes = f"input_shape = {schema.input_shape} and outputs = {schema.outputs}"
    failed = f"model.name: {name} failed for {sizes}"
    with blaming(failed), seeded(seed), one_thread(), building("model.name"):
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
            with torch.no_grad():
                call_model(model.eval(), Records.made_up(schema, 2).take(np.arange(2)), schema)
    check_trainable(model, "model.name", budget)
    return model
