"""A study's optimizer: a class of `torch.optim`, or the user's own."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference

MakeOptimizer = Callable[[list[Tensor], float], Any]  # from the parameters and the rate


def optimizer_of(study: Study, code: Mapping[str, Code]) -> MakeOptimizer | None:
    """None stands for plain SGD."""
    name, options = study.optimizer.name, study.optimizer.options
    if name.lower() == "sgd" and not options and not study.train.clip:
        return None
    if "lr" in options:
        raise InputError("optimizer.options.lr: the rate is train.lr")
    build = load(name, code, "optimizer.name") if is_reference(name) else _of_torch(name)

    def make(parameters: list[Tensor], lr: float) -> Any:
        with blaming(f"optimizer.name: {name} could not be made"):
            optimizer = build(parameters, lr=lr, **copy.deepcopy(options))
        if not hasattr(optimizer, "step"):
            raise InputError(f"optimizer.name: {name} gave a {type(optimizer).__name__}")
        if study.privacy.level == "record" and needs_closure(optimizer):
            raise InputError(
                f"optimizer.name: {name} takes many gradients for a step, and record-level "
                "privacy accounts for one"
            )
        return optimizer

    return make


def needs_closure(optimizer: Any) -> bool:
    """Whether it must find the loss and its gradients by itself, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _of_torch(name: str) -> Callable[..., Any]:
    classes = {
        own: kind
        for own, kind in vars(torch.optim).items()
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
    }
    for own, kind in classes.items():
        if own.lower() == name.lower():
            return kind
    raise InputError(
        f"optimizer.name: {name} is not file.py:function or one of {', '.join(sorted(classes))}"
    )
