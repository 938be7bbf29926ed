"""What is trained and stored: a model's losses on each record of a batch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models import losses
from fedcmi_flwr.models.arguments import call_model
from fedcmi_flwr.models.records import Batch, for_user, label_positions
from fedcmi_flwr.models.transfers import upload
from fedcmi_flwr.study.code import Code, load, where
from fedcmi_flwr.study.keys import Study


class Objective(Protocol):
    """A study's losses. Each has one value for each record of the batch."""

    def __call__(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        """Return all that are stored, by name, the default first."""

    def training_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the one that training lowers."""


@dataclass(frozen=True)
class TaskLosses:
    """The usual losses of the data's task."""

    schema: Schema
    name: str  # the model's, for messages
    keeps_scores: bool = False  # whether to give "scores" and "labels" too

    def __call__(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        outputs = self.outputs(model, batch)
        task = losses.BY_TASK[self.schema.task]
        stored = {name: loss(outputs, batch["y"]) for name, loss in task.stored.items()}
        if not self.keeps_scores:
            return stored
        scores = task.logits(outputs[..., : self.schema.outputs])
        return stored | {"scores": scores, "labels": batch["y"]}

    def training_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        task = losses.BY_TASK[self.schema.task]
        return task.stored[task.trained](self.outputs(model, batch), batch["y"])

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Call the model, and return its logits or predictions as [records, ..., outputs].

        A head may have more logits than there are classes. The classes' logits then come first.
        """
        returned, count = call_model(model, batch, self.schema), len(batch["y"])
        if isinstance(returned, Mapping):  # as transformers and torchvision name them
            returned = returned.get("logits", returned.get("out", returned))
        returned = getattr(returned, "logits", returned)
        parts = returned if isinstance(returned, tuple | list) else [returned]
        tensors = list({id(part): part for part in parts if isinstance(part, Tensor)}.values())
        # For one record, a penalty of the whole batch has the size of one logit.
        tensors = [tensor for tensor in tensors if tensor.ndim] or tensors
        readings = [reading for t in tensors for reading in _readings(t, count, self.schema)]
        # Beside logits of the exact width, a wider tensor is an embedding.
        exact = [reading for reading in readings if reading.shape[-1] <= self.schema.outputs]
        readings = exact or readings
        if len(readings) > 1:
            raise InputError(
                f"model.name: what {self.name} returns can be read as logits in {len(readings)} "
                "ways. Say which with model.losses."
            )
        if readings:
            return _classes_in_front(readings[0].float(), self.schema)
        given = " and ".join(str(tuple(t.shape)) for t in tensors) or f"a {type(returned).__name__}"
        needed = count, *label_positions(self.schema), self.schema.outputs
        raise InputError(
            f"model.name: {self.name} gives {given} for a batch of shape "
            f"{tuple(batch['x'].shape)}. The data's task is {self.schema.task}, which needs a "
            f"tensor of shape {needed}. For any other output, set data.task or give model.losses."
        )


def _readings(output: Tensor, count: int, schema: Schema) -> list[Tensor]:
    """Return each way to read a tensor as [records, ..., outputs].

    Axes of size 1 do not count, since a model may squeeze away one output or one record.
    """
    sizes, positions = _squeezed(output.shape), label_positions(schema)
    if schema.task in ("regression", "multi-label"):
        shapes = (count, schema.outputs), (count, *(schema.stored_label.shape or [schema.outputs]))
        return [output.reshape(shapes[0])] if sizes in map(_squeezed, shapes) else []
    width = output.numel() // (count * math.prod(positions))
    if width < schema.outputs and (width, schema.outputs) != (1, 2):
        return []
    readings = []
    if sizes == _squeezed((count, *positions, width)):
        readings.append(output.reshape(count, *positions, width))
    has_channels = schema.task == "segmentation" and width > 1
    if has_channels and sizes == _squeezed((count, width, *positions)):
        readings.append(output.reshape(count, width, *positions).movedim(1, -1))
    return readings


def _classes_in_front(logits: Tensor, schema: Schema) -> Tensor:
    """Move the classes' logits to the front. In a wide head, the class stored as 7 has logit 7."""
    values, width = schema.stored_label.values, logits.shape[-1]
    if not values or width <= schema.outputs or not all(v in range(width) for v in values):
        return logits
    order = np.array([*values, *sorted(set(range(width)) - set(values))], np.int64)
    return logits[..., upload(order, logits.device)]


@dataclass(frozen=True)
class UserLosses:
    """A user's `losses(model, batch)`, whose first is trained on."""

    schema: Schema
    function: Callable[..., Any]

    def __call__(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        returned, count = self.function(model, for_user(batch, self.schema)), len(batch["y"])
        if not isinstance(returned, Mapping) or not returned:
            raise self._refusal(
                f"returns a {type(returned).__name__}, not a dict of losses by name"
            )
        for name, values in returned.items():
            if not isinstance(name, str) or not name.isprintable() or not name:
                raise self._refusal(f"names a loss {name!r}, and names are text")
            if not isinstance(values, Tensor) or _squeezed(values.shape) != _squeezed((count,)):
                shape = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise self._refusal(
                    f"gives {shape} as `{name}` for {count} records. It must give a tensor with "
                    'one value a record, as with reduction="none"'
                )
        return {name: values.reshape(count).float() for name, values in returned.items()}

    def training_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return next(iter(self(model, batch).values()))

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"model.losses: {where(self.function)} {problem}.")


class WithLoss(nn.Module):
    """A model and its training loss, which may read the weights that `functional_call` swaps."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> Tensor:
        return self.objective.training_loss(self.model, batch)


def objective_of(study: Study, schema: Schema, code: Mapping[str, Code]) -> Objective:
    """Return the user's losses, or else the usual ones of the data's task."""
    if study.model.losses:
        return UserLosses(schema, load(study.model.losses, code, "model.losses"))
    if schema.task not in losses.BY_TASK:
        raise InputError(f'data.task = "{schema.task}" has no usual loss, so give model.losses')
    if study.evaluate.scores and schema.task == "segmentation":
        raise InputError("evaluate.scores needs one label a record, not one a pixel or token")
    return TaskLosses(schema, study.model.name, study.evaluate.scores)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
