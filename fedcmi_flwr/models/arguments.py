"""What a user's model is called with."""

import copy
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedcmi_flwr.data.dataset import Schema

_COUNTS = {"outputs", "num_classes", "n_classes"}
# Names for a record's shape, and for the number of outputs.
_SIZES = (
    re.compile("(?<!hidden_)shape|input|^in_"),
    re.compile("class|label|target|(?<!drop)out|action"),
)
_SETTINGS = re.compile("hid|layer|width|channel|unit|filter|depth|block|drop|emb|kernel|head")


@dataclass(frozen=True)
class Arguments:
    in_order: tuple[Any, ...]  # a record's shape, and then perhaps the number of outputs
    by_name: dict[str, Any]
    warnings: tuple[str, ...] = ()


def arguments_of(
    build: Callable[..., Any], schema: Schema, options: Mapping[str, Any]
) -> Arguments:
    """`input_shape` and `outputs` in order if it can take them, and the rest by name."""
    signature, sizes = inspect.signature(build), (schema.input_shape, schema.outputs)
    options = copy.deepcopy(dict(options))  # a model may add to its list of widths
    known = {"input_shape": sizes[0], "outputs": sizes[1], "vocabulary": schema.vocabulary}
    asked = {name: value for name, value in known.items() if name in signature.parameters}
    needed = {name for name, own in signature.parameters.items() if own.default is own.empty}
    asked |= dict.fromkeys(needed & _COUNTS, schema.outputs)
    places = list(signature.parameters.values())[:2]
    if places and _takes_shape(places[0]):
        is_setting = len(places) == 2 and _is_setting(places[1], _SIZES[1])
        rest = asked.keys() - {places[0].name} if is_setting else asked.keys() & {"vocabulary"}
        in_order, by_name = sizes[: 2 - is_setting], {name: asked[name] for name in rest} | options
        with suppress(TypeError):
            signature.bind(*in_order, **by_name)
            return Arguments(in_order, by_name, _doubts(places, in_order))
    return Arguments((), asked | options)


def _takes_shape(first: inspect.Parameter) -> bool:
    """`Net(width=64, depth=2)` and `Net(hidden=(128, 32), classes=10)` mean their defaults."""
    if first.name in (*_COUNTS, "vocabulary") or _is_setting(first, _SIZES[0]):
        return False
    may_be_shape = isinstance(first.default, tuple | list | None)
    return may_be_shape or "shape" in first.name or first.default is first.empty


def _is_setting(own: inspect.Parameter, size: re.Pattern[str]) -> bool:
    return _is_unnamed(own, size) and bool(_SETTINGS.search(own.name))


def _is_unnamed(own: inspect.Parameter, size: re.Pattern[str]) -> bool:
    """Whether it has a default, and a name that does not ask for this size."""
    return own.default is not own.empty and not size.search(own.name)


def _doubts(places: list[inspect.Parameter], given: tuple[Any, ...]) -> tuple[str, ...]:
    meanings = "a record's shape", "the number of outputs"
    return tuple(
        f"model.name: its argument `{own.name}` was given {meaning}, {value}, in place of its "
        f"default, {own.default!r}. If it means something else, set it in model.options."
        for own, value, size, meaning in zip(places, given, _SIZES, meanings, strict=False)
        if _is_unnamed(own, size) and own.default != value
    )
