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
        self._own = [own.detach() for own in parameters]
        self._starts = [own.clone() for own in parameters] if mu else []
        make, keys = optimizer_of(study, {}), study.optimizer
        can_fuse = keys.name.lower() in FUSED and parameters[0].device.type in ("cpu", "cuda")
        if make and can_fuse:
            options = {name: own for name, own in keys.options.items() if name not in _HOW}
            make = optimizer_of(study.changed(optimizer={"options": options | {"fused": True}}), {})
        self._optimizer = make(self._own, lr) if make else None

    def keep(self, tasks: int) -> None:
        """The others have no steps left, and momentum must not carry them on."""
        if tasks == len(self._own[0]):
            return
        self._starts = [start[:tasks] for start in self._starts]
        for own in self._own:
            own.grad, own.data = None, own.data[:tasks]
        for state in self._optimizer.state.values() if self._optimizer else ():
            state |= {k: v[:tasks] for k, v in state.items() if torch.is_tensor(v) and v.ndim}

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        slopes = list(gradients)
        for at, start in enumerate(self._starts):
            pull, slope = (self._own[at] - start).mul_(self._mu), slopes[at]
            slopes[at] = pull if slope is None else pull.add_(slope)
        if self._optimizer is None:
            for own, slope in zip(self._own, slopes, strict=True):
                if slope is not None:
                    own.sub_(slope, alpha=self._lr)
            return
        shrink = (self._clip / (norms(slopes) + 1e-6)).clamp(max=1) if self._clip else None
        for own, slope in zip(self._own, slopes, strict=True):
            if slope is not None and shrink is not None:
                slope = slope * shrink.view(-1, *[1] * (slope.ndim - 1))
            # Fused kernels read memory in order, whatever a tensor's strides.
            own.grad = None if slope is None else slope.contiguous()
        self._optimizer.step()


def norms(gradients: Sequence[Tensor | None]) -> Tensor:
    """Each task's, over all its parameters."""
    each = [own.reshape(len(own), -1).norm(dim=1) for own in gradients if own is not None]
    return torch.stack(each).norm(dim=0)
