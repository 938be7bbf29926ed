"""A step of the study's optimizer, with FedProx's proximal term and gradient clipping."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.study.code import Code, load
from fedcmi_flwr.study.keys import Study, is_reference


@dataclass
class Descent:
    """Steps the weights of one task, or those of several that are stacked on a first axis."""

    study: Study
    parameters: list[Tensor]
    optimizer: Any  # None for plain SGD, since the first of torch's costs seconds of imports
    lr: float
    config: Mapping[str, Any]  # what the strategy sent
    tasks: int = 1

    def __post_init__(self) -> None:
        self._mu = self.config.get("proximal-mu", 0)
        self._starts = [weight.detach().clone() for weight in self.parameters] if self._mu else []
        self._needs_closure = self.optimizer and _needs_closure(self.optimizer)

    def minimize(self, backward: Callable[[], Tensor]) -> None:
        """Take a step, given a function that returns the loss and sets each parameter's `grad`."""
        if self._needs_closure:
            self.optimizer.step(lambda: backward() + self._regularize())
        else:
            backward()
            self.step()

    def step(self) -> None:
        """Take a step on each parameter's `grad`."""
        if self._mu or self.study.train.clip:
            self._regularize()
        if self.optimizer:
            self.optimizer.step()
        elif moved := [weight for weight in self.parameters if weight.grad is not None]:
            gradients: list[Any] = [weight.grad for weight in moved]
            with torch.no_grad():
                torch._foreach_sub_(moved, gradients, alpha=self.lr)

    def drop_finished(self, tasks: int) -> None:
        """Keep only the first `tasks`, so that momentum does not move those with no steps left."""
        if tasks == self.tasks:
            return
        self.tasks, self._starts = tasks, [start[:tasks] for start in self._starts]
        for weight in self.parameters:
            weight.grad, weight.data = None, weight.data[:tasks]
        for state in self.optimizer.state.values() if self.optimizer else ():
            state |= {k: v[:tasks] for k, v in state.items() if torch.is_tensor(v) and v.ndim}

    @torch.no_grad()
    def _regularize(self) -> Tensor | float:
        """Add the proximal term's gradient, and clip. Return the term, if a closure needs it."""
        term: Tensor | float = 0.0
        for weight, start in zip(self.parameters, self._starts, strict=False):
            change = weight - start
            if self._needs_closure:
                term += self._mu / 2 * change.square().sum()
            change.mul_(self._mu)
            weight.grad = change if weight.grad is None else change.add_(weight.grad)
        clip, gradients = self.study.train.clip, [weight.grad for weight in self.parameters]
        if clip and any(gradient is not None for gradient in gradients):
            factors = (clip / (norms(gradients, self.tasks) + 1e-6)).clamp(max=1)
            for weight, gradient in zip(self.parameters, gradients, strict=True):
                if gradient is not None:
                    shape = [self.tasks, *[1] * gradient.ndim][: gradient.ndim]
                    weight.grad = gradient * factors.view(shape).to(gradient.dtype)
        return term


def norms(gradients: Sequence[Tensor | None], count: int) -> Tensor:
    """Return the norm over all parameters, for each of `count` stacked gradients."""
    parts = [part.reshape(count, -1).norm(dim=1) for part in gradients if part is not None]
    return torch.stack(parts).norm(dim=0)


@dataclass(frozen=True)
class OptimizerFactory:
    """Makes a study's optimizer from the parameters and a rate."""

    study: Study
    build: Callable[..., Any]
    default_lr: float | None = None  # that of a user's function, if the study gives no rate

    def __call__(self, parameters: list[Tensor], lr: float, **overrides: Any) -> Any:
        name, options = self.study.optimizer.name, self.study.optimizer.options
        with blaming(f"optimizer.name: {name} could not be made"):
            optimizer = self.build(parameters, lr=lr, **copy.deepcopy(options) | overrides)
        if not hasattr(optimizer, "step"):
            raise InputError(f"optimizer.name: {name} gave a {type(optimizer).__name__}")
        if self.study.privacy.level == "record" and _needs_closure(optimizer):
            raise InputError(
                f"optimizer.name: {name} takes many gradients for a step, and record-level "
                "privacy accounts for one"
            )
        return optimizer


def optimizer_of(study: Study, code: Mapping[str, Code]) -> OptimizerFactory | None:
    """Return what makes the study's optimizer, or None for plain SGD."""
    name, options = study.optimizer.name, study.optimizer.options
    if name.lower() == "sgd" and not options:
        return None
    if "lr" in options:
        raise InputError("optimizer.options.lr: the rate is train.lr")
    if is_reference(name):
        build = load(name, code, "optimizer.name")
        default = getattr(inspect.signature(build).parameters.get("lr"), "default", None)
        keeps_default = isinstance(default, int | float) and not study.gives("train.lr")
        return OptimizerFactory(study, build, default if keeps_default else None)
    classes = {
        class_name.lower(): kind
        for class_name, kind in inspect.getmembers(torch.optim, inspect.isclass)
        if torch.optim.Optimizer in kind.__mro__[1:]
    }
    if name.lower() not in classes:
        names = ", ".join(kind.__name__ for kind in classes.values())
        raise InputError(f"optimizer.name: {name} is not file.py:function or one of {names}")
    return OptimizerFactory(study, classes[name.lower()])


def _needs_closure(optimizer: Any) -> bool:
    """Tell whether it must compute the loss and its gradients by itself, as L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
