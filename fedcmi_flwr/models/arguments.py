"""The arguments with which a user's model is built and called."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from torch import Tensor, nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.models.records import Batch

_COUNTS = ("num_classes", "n_classes", "classes")  # other names for `outputs`
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def call_factory(build: Callable[..., Any], schema: Schema, options: Mapping[str, Any]) -> Any:
    """Call a user's class or function with its options, and with the sizes that it asks for.

    `input_shape`, `outputs` and `vocabulary` go by name. Under any other names, required
    arguments in the first two places get a record's shape and the number of outputs.
    """
    parameters = inspect.signature(build).parameters
    sizes: dict[str, Any] = {"input_shape": schema.input_shape, "outputs": schema.outputs}
    if schema.vocabulary or _is_required(parameters.get("vocabulary")):
        sizes["vocabulary"] = schema.vocabulary
    sizes |= {name: schema.outputs for name in _COUNTS if _is_required(parameters.get(name))}
    bound = build.keywords if isinstance(build, functools.partial) else {}
    by_name = {name: size for name, size in sizes.items() if name in parameters.keys() - bound}

    in_order: list[Any] = []
    for parameter, size in zip(parameters.values(), ("input_shape", "outputs"), strict=False):
        if parameter.kind is Parameter.VAR_POSITIONAL:
            in_order = [schema.input_shape, schema.outputs]
            break
        is_count = size == "outputs" and parameter.name in _COUNTS
        is_open = _is_required(parameter) and parameter.name not in by_name
        if parameter.kind not in _POSITIONAL or parameter.name in options:
            break
        if not (is_open or is_count or parameter.name == size):
            break
        in_order.append(sizes[size])
        by_name.pop(parameter.name, None)
    # The options are copied, since a model may add to its list of widths.
    return build(*in_order, **by_name | copy.deepcopy(dict(options)))


def call_model(model: nn.Module, batch: Batch, schema: Schema) -> Any:
    """Call a model on a batch's inputs. A text's mask goes to any model that can take it."""
    inputs = {key: batch[name] for key, name in schema.batch if name != "y"}
    if not inputs and not schema.more:
        return model(batch["x"])
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # TorchScript
        parameters = [Parameter("inputs", Parameter.VAR_POSITIONAL)]
    in_order, by_name = _place_inputs(inputs or {"x": batch["x"]}, parameters)
    takes_mask = any(p.name == "attention_mask" or p.kind is p.VAR_KEYWORD for p in parameters)
    if schema.vocabulary and takes_mask and "mask" not in dict(schema.batch).values():
        try:
            return model(*in_order, **by_name, attention_mask=batch["mask"])
        except TypeError as error:  # from a wrapper around a model that has no such argument
            if "unexpected keyword argument 'attention_mask'" not in str(error):
                raise
    return model(*in_order, **by_name)


def _place_inputs(
    inputs: Mapping[str, Tensor], parameters: list[Parameter]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Match inputs to the arguments of `forward`: by name where possible, or else in order."""
    names = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    by_name = {key: values for key, values in inputs.items() if key in names}
    others = [key for key in inputs if key not in names]
    kinds = {parameter.kind for parameter in parameters}
    if len(inputs) == 1 and others and not kinds <= {Parameter.VAR_KEYWORD}:
        return list(inputs.values()), {}
    takes_any_name = Parameter.VAR_KEYWORD in kinds
    for parameter in parameters:
        is_open = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.name not in inputs
        if others and is_open and (_is_required(parameter) or not takes_any_name):
            by_name[parameter.name] = inputs[others.pop(0)]
    if takes_any_name:
        by_name |= {key: inputs[key] for key in others}
        others = []
    # Hooks see only the inputs that come in order, so the first ones do.
    in_order = []
    for parameter in parameters:
        if parameter.kind not in _POSITIONAL or parameter.name not in by_name:
            break
        in_order.append(by_name.pop(parameter.name))
    return [*in_order, *(inputs[key] for key in others)], by_name


def _is_required(parameter: Parameter | None) -> bool:
    return parameter is not None and parameter.default is Parameter.empty
