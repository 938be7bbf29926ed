"""A study's optimizer over many tasks' copies, with FedProx's term and clipping."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedcmi_flwr.clients.methods.optimizers import optimizer_of
from fedcmi_flwr.study.keys import Study

# These treat each value by itself, so one of them can step all the tasks. Adafactor would not.
FUSED = ("sgd", "adam", "adamw")
ELEMENTWISE = (
    *FUSED,
    "adadelta",
    "adagrad",
    "adamax",
    "asgd",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
)
_HOW = {"fused", "foreach", "differentiable", "capturable"}  # these change no result


class Descent:
    def __init__(self, study: Study, parameters: list[Tensor], lr: float, mu: float) -> None:
        """`parameters` are [task, ...], and are trained in place."""
        self._lr, self._mu, self._clip = lr, mu, study.train.clip
        self._parameters = [parameter.detach() for parameter in parameters]
        self._starts = [parameter.clone() for parameter in parameters] if mu else []
        make, keys = optimizer_of(study, {}), study.optimizer
        can_fuse = keys.name.lower() in FUSED and parameters[0].device.type in ("cpu", "cuda")
        if make and can_fuse:
            options = {name: value for name, value in keys.options.items() if name not in _HOW}
            make = optimizer_of(study.changed(optimizer={"options": options | {"fused": True}}), {})
        self._optimizer = make(self._parameters, lr) if make else None

    def drop_finished(self, tasks: int) -> None:
        """Keep only the first `tasks`, so that momentum does not move those with no steps left."""
        if tasks == len(self._parameters[0]):
            return
        self._starts = [start[:tasks] for start in self._starts]
        for parameter in self._parameters:
            parameter.grad, parameter.data = None, parameter.data[:tasks]
        for state in self._optimizer.state.values() if self._optimizer else ():
            state |= {k: v[:tasks] for k, v in state.items() if torch.is_tensor(v) and v.ndim}

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        totals = list(gradients)
        for index, start in enumerate(self._starts):
            proximal, gradient = (self._parameters[index] - start).mul_(self._mu), totals[index]
            totals[index] = proximal if gradient is None else proximal.add_(gradient)
        if self._optimizer is None:
            for parameter, gradient in zip(self._parameters, totals, strict=True):
                if gradient is not None:
                    parameter.sub_(gradient, alpha=self._lr)
            return
        shrink = (self._clip / (norms(totals) + 1e-6)).clamp(max=1) if self._clip else None
        for parameter, gradient in zip(self._parameters, totals, strict=True):
            if gradient is not None and shrink is not None:
                gradient = gradient * shrink.view(-1, *[1] * (gradient.ndim - 1))
            # Fused kernels read memory in order, whatever a tensor's strides.
            parameter.grad = None if gradient is None else gradient.contiguous()
        self._optimizer.step()


def norms(gradients: Sequence[Tensor | None]) -> Tensor:
    """Return the norm of each task's gradient, over all its parameters."""
    each = [
        gradient.reshape(len(gradient), -1).norm(dim=1)
        for gradient in gradients
        if gradient is not None
    ]
    return torch.stack(each).norm(dim=0)
