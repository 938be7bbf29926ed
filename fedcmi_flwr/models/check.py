"""Finding out before training that a model does not fit the data, or its losses."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError, blaming, explain
from fedcmi_flwr.helpers.generators import seeded
from fedcmi_flwr.models.objective import Objective, TaskLosses
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.models.snapshot import Snapshot
from fedcmi_flwr.study.keys import Study, is_reference

_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "ToCopy", "Clone")


def check_fit(
    model: nn.Module, objective: Objective, study: Study, records: Records, smallest_batch: int
) -> tuple[list[str], list[str]]:
    """Run the model as training and evaluation will, and give its losses' names and any warning."""
    batch, name = records.take(np.arange(min(smallest_batch, 3))), study.model.name
    try:
        with seeded(0):
            trained = objective.trained(model.train(), {k: v.clone() for k, v in batch.items()})
            stored = list(objective(model.eval(), batch))[: -2 if study.evaluate.scores else None]
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        x, subject = batch["x"], f"model.name: {name}"
        if study.model.losses:
            subject = f"model.losses: {study.model.losses}"
        hint = ' If its inputs are ids, set data.inputs = "raw".'
        has_ids = any(
            isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules()
        )
        raise InputError(
            f"{subject} fails on a {str(x.dtype).removeprefix('torch.')} batch of shape "
            f"{tuple(x.shape)}: {explain(error)}{hint * (has_ids and x.is_floating_point())}"
        ) from error
    if not trained.requires_grad and (study.adapt or not is_reference(study.method.name)):
        what = f"the first loss, `{stored[0]}`," if study.model.losses else f"the output of {name}"
        raise InputError(f"model.name: {what} depends on no trainable parameter")
    is_own = is_reference(name) or study.model.losses
    warnings = list(_depends_on_batch(model, objective, records)) if is_own else []
    if not isinstance(objective, TaskLosses) or records.schema.task == "regression":
        return stored, warnings
    with seeded(0):
        outputs = [objective.outputs(model.train(mode), batch) for mode in (True, False)]
    if not any(map(_are_chances, outputs)):
        return stored, warnings
    problem = (
        f"The outputs of {name.rpartition('/')[2]} are probabilities, and the losses take them for "
        "logits, which hampers training and falsifies the losses. Drop its last softmax or "
        "sigmoid, or give model.losses."
    )
    if outputs[0].shape[-1] == 1 or records.schema.task == "multi-label":
        raise InputError(f"model.name: {problem}")  # every prediction would be positive
    return stored, [*warnings, problem]


def _depends_on_batch(model: nn.Module, objective: Objective, records: Records) -> Iterator[str]:
    with blaming("the model fails in evaluation"):
        layer = (
            mixing_layer(model, objective, records, training=False) if len(records) > 3 else None
        )
    if layer:
        yield (
            f"Even in evaluation, what {layer} gives for a record depends on the rest of its "
            "batch. A client's trained and held-out records are scored together, so they shape "
            "each other's losses."
        )


def _are_chances(outputs: Tensor) -> bool:
    step = outputs.grad_fn
    while step and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    if step and step.name().startswith(("Sigmoid", "Softmax")):
        return True
    sums_to_one = outputs.shape[-1] > 1 and ((outputs.sum(-1) - 1).abs() < 1e-4).all()
    return bool(sums_to_one and (outputs >= 0).all() and (outputs != outputs[:1]).any())


@torch.no_grad()
def mixing_layer(
    model: nn.Module, objective: Objective, records: Records, *, training: bool = True
) -> str | None:
    """The layer at which one record of a batch changes what another gets."""
    layers = {f"layer `{name}`": own for name, own in model.train(training).named_modules() if name}
    for name, layer in layers.items():
        # Behind a layer that starts at zero, the trial below would not see these.
        is_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        if is_norm and (layer.training or layer.running_mean is None):
            return name
    for layer in layers.values():
        if isinstance(layer, nn.RReLU):  # how many numbers it draws depends on the batch
            layer.eval()
    snapshot = Snapshot(model, but_not_values_of=model.parameters())

    def first_records(rows: list[int]) -> dict[str, Tensor]:
        seen: dict[str, Tensor] = {}
        for name, layer in layers.items():

            def keep(_: nn.Module, __: object, output: object, name: str = name) -> None:
                if isinstance(output, Tensor) and output.shape[:1] == (len(rows),):
                    seen.setdefault(name, output[:2].float().clone())

            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_hook(keep)
        snapshot.reseed(0)
        with seeded(0):
            seen["the forward or the loss"] = objective.trained(
                model, records.take(np.array(rows))
            )[:2]
        snapshot.restore()  # which also removes the hooks
        return seen

    one, other = first_records([0, 1, 2]), first_records([0, 1, 3])
    differ = [name for name in one if not torch.allclose(one[name], other[name], atol=1e-6)]
    return differ[0] if differ and differ[-1] not in layers else None
