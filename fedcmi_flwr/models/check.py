"""Checks, before training, that a model and its losses fit the data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fedcmi_flwr.errors import InputError, explain
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.models.objective import Objective, TaskLosses
from fedcmi_flwr.models.records import Batch, Records, stored_labels
from fedcmi_flwr.models.snapshot import Snapshot
from fedcmi_flwr.study.keys import Study, is_reference

# The steps of autograd after which probabilities are still probabilities.
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "IndexBackward"),
    *("Permute", "Transpose", "ToCopy", "Clone", "Clamp"),
)
_ELEMENTWISE = {
    *("sub", "__sub__", "__rsub__", "mul", "__mul__", "eq", "__eq__", "ne", "__ne__"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
}


def check_fit(model: nn.Module, objective: Objective, study: Study, batch: Batch) -> list[str]:
    """Run the model as training and scoring will, and return the names of its losses.

    Raises:
        InputError: It fails, has nothing to train, or gives probabilities in place of logits.
    """
    name = study.model.name
    try:
        with seeded(0):
            trained = objective.trained(model.train(), {k: v.clone() for k, v in batch.items()})
            losses = list(objective(model.eval(), batch))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        x, subject = batch["x"], f"model.name: {name}"
        if study.model.losses:
            subject = f"model.losses: {study.model.losses}"
        problem = explain(error)
        layers = model.modules()
        if x.is_floating_point() and any(
            isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in layers
        ):
            problem += ' If its inputs are ids, set data.inputs = "raw".'
        raise InputError(
            f"{subject} fails on a {str(x.dtype).removeprefix('torch.')} batch of shape "
            f"{tuple(x.shape)}: {problem}"
        ) from error
    if not trained.requires_grad and (study.adapt or not is_reference(study.method.name)):
        what = f"the first loss, `{losses[0]}`," if study.model.losses else f"the output of {name}"
        raise InputError(f"model.name: {what} depends on no trainable parameter")
    if isinstance(objective, TaskLosses) and objective.schema.task != "regression":
        with seeded(0):
            outputs = [objective.outputs(model.train(mode), batch) for mode in (True, False)]
        if any(map(_are_probabilities, outputs)):
            raise InputError(
                f"model.name: {name} gives probabilities, and the usual losses take logits. Drop "
                "its last softmax or sigmoid, or give model.losses."
            )
    return losses[:-2] if study.evaluate.scores else losses  # the last two are scores and labels


def _are_probabilities(outputs: Tensor) -> bool:
    step = outputs.grad_fn
    while step and step.name().startswith(_REARRANGING):
        step = step.next_functions[0][0]
    if step and step.name().startswith(("Sigmoid", "Softmax")):
        return True
    sums_to_one = outputs.shape[-1] > 1 and ((outputs.sum(-1) - 1).abs() < 1e-4).all()
    return bool(sums_to_one and (outputs >= 0).all() and (outputs != outputs[:1]).any())


class BroadcastError(ValueError):
    """It is no InputError, so that whoever catches it adds the line of the user's code."""


class BroadcastCheck(TorchFunctionMode):
    """Refuses code that sets labels of shape [n] against outputs of [n, 1], or the reverse.

    torch makes an [n, n] table of them, in which each output meets every record's label.
    """

    def __init__(self, records: Records) -> None:
        super().__init__()
        self._labels = stored_labels(records.tensors["y"], records.schema).float().unique()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        operands = [arg for arg in args[:2] if isinstance(arg, Tensor)]
        if getattr(func, "__name__", "") in _ELEMENTWISE and len(operands) == 2:
            self._check(*sorted(operands, key=lambda operand: operand.ndim))
        return func(*args, **kwargs or {})

    def _check(self, flat: Tensor, column: Tensor) -> None:
        if flat.ndim != 1 or len(flat) < 2 or column.shape != (len(flat), 1):
            return
        is_flat, is_column = self._are_labels(flat), self._are_labels(column)
        if is_flat != is_column:
            labels, outputs = (flat, column) if is_flat else (column, flat)
            raise BroadcastError(
                f"labels of shape {list(labels.shape)} meet outputs of shape "
                f"{list(outputs.shape)}, so each output would be compared with every label. "
                "Give them one shape, as with y.view_as(outputs)"
            )

    def _are_labels(self, tensor: Tensor) -> bool:
        return not tensor.requires_grad and bool(torch.isin(tensor.float(), self._labels).all())


@torch.no_grad()
def mixing_layer(
    model: nn.Module, objective: Objective, records: Records, *, training: bool = True
) -> str | None:
    """Name the layer at which one record of a batch changes what another gets, or return None."""
    model.train(training)
    layers = {f"layer `{name}`": layer for name, layer in model.named_modules() if name}
    for name, layer in layers.items():
        # Behind a layer that starts at zero, the comparison below would not see these.
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            return name
    for layer in layers.values():
        if isinstance(layer, nn.RReLU):  # how many numbers it draws depends on the batch
            layer.eval()
    snapshot = Snapshot(model, but_not_values_of=model.parameters())

    def first_two_outputs(rows: list[int]) -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}
        for name, layer in layers.items():

            def keep(_: nn.Module, __: object, output: object, name: str = name) -> None:
                if isinstance(output, Tensor) and output.shape[:1] == (len(rows),):
                    seen.setdefault(name, output[:2].float().clone())

            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(keep)
        snapshot.reseed(0)
        with seeded(0):
            losses = objective.trained(model, records.take(np.array(rows)))
        snapshot.restore()  # which also removes the hooks
        return seen | {"the forward or the loss": losses[:2]}

    one, other = first_two_outputs([0, 1, 2]), first_two_outputs([0, 1, 3])
    differ = [name for name in one if not torch.allclose(one[name], other[name], atol=1e-6)]
    return differ[0] if differ and differ[-1] not in layers else None
