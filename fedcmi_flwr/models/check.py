"""Finding out before training that a model does not fit the data."""

import copy

import torch
from torch import Tensor, nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.errors import InputError, explain
from fedcmi_flwr.models.loader import seeded


def check_fit(model: nn.Module, name: str, schema: Schema, smallest_batch: int) -> None:
    """Run the model as training and evaluation will. This moves its buffers."""
    count = min(smallest_batch, 2)
    shape = (count, *schema.input_shape)
    try:
        with seeded(0):
            outputs = [model.train(mode)(torch.zeros(shape)) for mode in (True, False)]
    except Exception as error:
        raise InputError(
            f"model.name: {name} fails on a float32 batch of shape {shape}: {explain(error)}"
        ) from error
    allowed: list[tuple[int, ...]] = [(count, schema.outputs)]
    if schema.classes is None and schema.outputs == 1:
        allowed.append((count,))
    for output in outputs:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if found not in allowed:
            what = "a prediction" if schema.classes is None else "a logit for each class"
            raise InputError(
                f"model.name: {name} gives {found} for a batch of shape {shape}. "
                f"It must give {what}: a tensor of shape {allowed[0]}."
            )
    if not outputs[0].requires_grad:
        raise InputError(f"model.name: the output of {name} depends on no trainable parameter")


@torch.no_grad()
def mixes_records(model: nn.Module, schema: Schema) -> bool:
    """Whether, in training, one record of a batch can change what the model does for another."""
    # Behind a layer that starts at zero, the trial below would not see these.
    norms = (m for m in model.train().modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if any(norm.training or norm.running_mean is None for norm in norms):
        return True
    with seeded(0):
        x = torch.rand(4, *schema.input_shape)
    for layer in model.modules():
        if isinstance(layer, nn.RReLU):  # how many numbers it draws depends on the batch
            layer.eval()
    start, outputs = copy.deepcopy(model.state_dict()), []
    for batch in x[:3], x[[0, 1, 3]]:
        model.load_state_dict(start)  # a pass may move buffers
        with seeded(0):
            outputs.append(model(batch.clone())[:2])
    return not torch.allclose(outputs[0], outputs[1], atol=1e-6)
