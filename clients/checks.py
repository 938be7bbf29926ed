"""Checks, before training, that a model and its losses fit the data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fedcmi_flwr.clients.context import Context
from fedcmi_flwr.errors import InputError, blaming
from fedcmi_flwr.models.objective import TaskLosses
from fedcmi_flwr.models.records import Records, stored_labels
from fedcmi_flwr.sampling.partitions import Rows
from fedcmi_flwr.study.keys import is_reference

# The steps of autograd after which probabilities are still probabilities.
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "IndexBackward"),
    *("Permute", "Transpose", "ToCopy", "Clone", "Clamp"),
)
_ELEMENTWISE = {
    *("sub", "__sub__", "__rsub__", "mul", "__mul__", "eq", "__eq__", "ne", "__ne__"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
}


def check_fit(context: Context, size: int) -> list[str]:
    """Run the model on `size` records as training and scoring will, and name its losses.

    Raises:
        InputError: It fails, has nothing to train, or gives probabilities in place of logits.
    """
    study, objective, batch = context.study, context.objective, context.records.head(size)
    name, x, model = study.model.name, batch["x"], context.model.module
    subject = f"model.losses: {study.model.losses}" if study.model.losses else f"model.name: {name}"
    failure = f"{subject} fails on a {str(x.dtype).removeprefix('torch.')} batch of shape "
    failure += str(tuple(x.shape))
    embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    if embeds and x.is_floating_point():
        failure += ' (if its inputs are ids, set data.inputs = "raw")'
    with blaming(failure), torch.enable_grad():
        trained = objective.training_loss(model.train(), context.records.head(size))
        losses = list(objective(model.eval(), batch))
        if isinstance(objective, TaskLosses) and objective.schema.task != "regression":
            outputs = [objective.outputs(model.train(mode), batch) for mode in (True, False)]
            if any(map(_are_probabilities, outputs)):
                raise InputError(
                    f"model.name: {name} gives probabilities, and the usual losses take logits. "
                    "Drop its last softmax or sigmoid, or give model.losses."
                )
    if not trained.requires_grad and (study.adapt or not is_reference(study.method.name)):
        what = f"the first loss, `{losses[0]}`," if study.model.losses else f"the output of {name}"
        raise InputError(f"model.name: {what} depends on no trainable parameter")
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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


def mixing_layer(
    context: Context, weights: Tensor | None = None, *, training: bool, strict: bool = False
) -> str | None:
    """Name the layer at which one record of a batch changes what another gets, or return None.

    Args:
        strict: Allow for almost no rounding, and also look for an effect of the batch's size.
    """
    named = context.model.module.named_modules()
    layers = {f"layer `{name}`": layer for name, layer in named if name}
    with context.model.task(weights) as module:
        module.train(training)
        for name, layer in layers.items():
            # Behind a layer that starts at zero, the comparison below would not see these.
            if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
                return name

    def outputs(rows: Rows) -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}
        with context.model.task(weights) as module, torch.no_grad():
            module.train(training)
            for name, layer in layers.items():

                def keep(_: nn.Module, __: object, output: object, name: str = name) -> None:
                    if isinstance(output, Tensor) and output.shape[:1] == (len(rows),):
                        seen.setdefault(name, output.float().clone())

                if isinstance(layer, nn.RReLU):  # how many numbers it draws depends on the batch
                    layer.eval()
                if not isinstance(layer, torch.jit.ScriptModule):
                    layer.register_forward_hook(keep)  # until the next task
            losses = list(context.objective(module, context.records.take(rows)).values())
        losses = losses if strict or not context.study.model.losses else losses[:1]
        flat = [values.float().reshape(len(rows), -1) for values in losses]
        return seen | {"the forward or the loss": torch.cat(flat, dim=1)}

    rows = np.arange(7) % len(context.records)
    usual, others = outputs(rows), len(context.records) - 1 - rows
    for place in (0, 3, 6) if strict else (0,):
        # In a batch of the same shape, even the rounding is mostly the same.
        among_others = np.where(np.arange(7) == place, rows, others)
        batches = [(among_others, place, (1e-6, 0.0) if strict else (1e-5, 1e-6))]
        if strict:
            batches.append((rows[[place, place]], 0, (1e-4, 1e-5)))
        for batch, row, tolerances in batches:
            differ = [
                name
                for name, values in outputs(batch).items()
                if name in usual and values.shape[1:] == usual[name].shape[1:]
                if not torch.allclose(values[row], usual[name][place], *tolerances)
            ]
            if differ and differ[-1] not in layers:
                return differ[0]
    return None
