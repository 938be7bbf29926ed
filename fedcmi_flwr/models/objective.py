"""What is trained and stored: a model's losses on each record of a batch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models import losses
from fedcmi_flwr.models.records import Batch, for_user
from fedcmi_flwr.study.code import Code, load, where
from fedcmi_flwr.study.keys import Study


class Objective(Protocol):
    """A study's losses. Each has one value for each record of the batch.

    Example:
        class Absolute:
            def __call__(self, model, batch):
                return {"absolute": self.trained(model, batch)}

            def trained(self, model, batch):
                return (model(batch["x"]) - batch["y"]).abs().sum(1)
    """

    def __call__(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        """All that are stored, by name, the default first."""

    def trained(self, model: nn.Module, batch: Batch) -> Tensor:
        """The one that training lowers."""


@dataclass(frozen=True)
class TaskLosses:
    """The usual losses of the data's task."""

    schema: Schema
    name: str  # the model's, for messages
    keeps_scores: bool = False  # whether to give "scores" and "labels" too

    def __call__(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        outputs = self.outputs(model, batch)
        task = losses.BY_TASK[self.schema.task]
        kept = {"scores": task.scores(outputs), "labels": batch["y"]} if self.keeps_scores else {}
        return {name: loss(outputs, batch["y"]) for name, loss in task.stored.items()} | kept

    def trained(self, model: nn.Module, batch: Batch) -> Tensor:
        task = losses.BY_TASK[self.schema.task]
        return task.stored[task.trained](self.outputs(model, batch), batch["y"])

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """The model's logits or predictions, out of whatever it returns."""
        schema, count = self.schema, len(batch["y"])
        found = call(model, batch, schema)
        found = found.get("logits", found) if isinstance(found, Mapping) else found
        found = getattr(found, "logits", found)
        each = schema.input_shape if schema.task == "next-token" else ()
        one_logit = schema.task == "classes" and schema.outputs == 2
        shapes = [(count, *each, schema.outputs)] + [(count, 1)] * one_logit
        fitting = {
            id(output): (output, shape)
            for output in (found if isinstance(found, tuple | list) else [found])
            for shape in shapes
            # A model may squeeze away an axis of one output, or of one record.
            if isinstance(output, Tensor) and _squeezed(output.shape) == _squeezed(shape)
        }
        # For one record, a penalty of the whole batch has the size of one logit.
        fitting = {key: own for key, own in fitting.items() if own[0].ndim} or fitting
        if len(fitting) > 1:
            raise InputError(
                f"model.name: {self.name} returns {len(fitting)} tensors that could be its "
                "logits. Say which with model.losses."
            )
        if fitting:
            ((output, shape),) = fitting.values()
            return output.reshape(shape).float()
        gives = tuple(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        what = "a prediction" if schema.task == "regression" else "logits"
        raise InputError(
            f"model.name: {self.name} gives {gives} for a batch of shape "
            f"{tuple(batch['x'].shape)}. It must give {what}: a tensor of shape {shapes[0]}. "
            "For any other output, give model.losses."
        )


@dataclass(frozen=True)
class OwnLosses:
    """A user's `losses(model, batch)`, whose first is trained on."""

    schema: Schema
    function: Callable[..., Any]

    def __call__(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        found, count = self.function(model, for_user(batch, self.schema)), len(batch["y"])
        if not isinstance(found, Mapping) or not found:
            raise self._refusal(f"returns a {type(found).__name__}, not a dict of losses by name")
        for name, values in found.items():
            if not isinstance(name, str) or not name.isprintable() or not name:
                raise self._refusal(f"names a loss {name!r}, and names are text")
            if not isinstance(values, Tensor) or _squeezed(values.shape) != _squeezed((count,)):
                shape = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise self._refusal(
                    f"gives {shape} as `{name}` for {count} records. It must give a tensor with "
                    'one value a record, as with reduction="none"'
                )
        return {name: values.reshape(count).float() for name, values in found.items()}

    def trained(self, model: nn.Module, batch: Batch) -> Tensor:
        return next(iter(self(model, batch).values()))

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"model.losses: {where(self.function)} {problem}.")


def objective_of(study: Study, schema: Schema, code: Mapping[str, Code]) -> Objective:
    if study.model.losses:
        return OwnLosses(schema, load(study.model.losses, code, "model.losses"))
    if schema.task not in losses.BY_TASK:
        raise InputError(f'data.task = "{schema.task}" has no usual loss, so give model.losses')
    return TaskLosses(schema, study.model.name, study.evaluate.scores)


def call(model: nn.Module, batch: Batch, schema: Schema) -> Any:
    """The model on the batch's inputs: by name where it has those names, or else in order."""
    if not schema.more:
        return model(batch["x"])
    try:
        asked = inspect.signature(model.forward).parameters
    except ValueError:  # TorchScript
        asked = inspect.Signature().parameters
    inputs = {key: batch[name] for key, name in schema.batch if name != "y"}
    if len(inputs) > 1:
        return model(**inputs) if inputs.keys() <= asked.keys() else model(*inputs.values())
    if "attention_mask" in asked and "mask" in batch:
        return model(batch["x"], attention_mask=batch["mask"])
    return model(batch["x"])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
