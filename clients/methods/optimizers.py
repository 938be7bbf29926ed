"""A study's optimizer: a class of `torch.optim`, or the user's own."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference


@dataclass(frozen=True)
class OptimizerFactory:
    """Makes a study's optimizer from the parameters and a rate."""

    study: Study
    build: Callable[..., Any]
    default_lr: float | None = None  # that of a user's function, if the study gives no rate

    def __call__(self, parameters: list[Tensor], lr: float) -> Any:
        name, options = self.study.optimizer.name, self.study.optimizer.options
        with blaming(f"optimizer.name: {name} could not be made"):
            optimizer = self.build(parameters, lr=lr, **copy.deepcopy(options))
        if not hasattr(optimizer, "step"):
            raise InputError(f"optimizer.name: {name} gave a {type(optimizer).__name__}")
        if self.study.privacy.level == "record" and needs_closure(optimizer):
            raise InputError(
                f"optimizer.name: {name} takes many gradients for a step, and record-level "
                "privacy accounts for one"
            )
        return optimizer


def optimizer_of(study: Study, code: Mapping[str, Code]) -> OptimizerFactory | None:
    """Return what makes the study's optimizer, or None for plain SGD."""
    name, options = study.optimizer.name, study.optimizer.options
    if name.lower() == "sgd" and not options and not study.train.clip:
        return None
    if "lr" in options:
        raise InputError("optimizer.options.lr: the rate is train.lr")
    if not is_reference(name):
        return OptimizerFactory(study, _torch_class(name))
    build = load(name, code, "optimizer.name")
    default = getattr(inspect.signature(build).parameters.get("lr"), "default", None)
    keeps_default = isinstance(default, int | float) and not study.gives("train.lr")
    return OptimizerFactory(study, build, default if keeps_default else None)


def needs_closure(optimizer: Any) -> bool:
    """Tell whether it must compute the loss and its gradients by itself, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _torch_class(name: str) -> Callable[..., Any]:
    """Look up a class of `torch.optim`, in any letter case."""
    classes = {
        class_name: kind
        for class_name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
    }
    for class_name, kind in classes.items():
        if class_name.lower() == name.lower():
            return kind
    raise InputError(
        f"optimizer.name: {name} is not file.py:function or one of {', '.join(sorted(classes))}"
    )
