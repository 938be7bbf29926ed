"""From a request to what one task sees, and from what it leaves to arrays."""

import json
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import prefixed, under
from fedcmi_flwr.models import trees
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.study.keys import Study
from fedcmi_flwr.wire.requests import Arrays, Request


def local_of(
    study: Study,
    recipe: Recipe,
    model: nn.Module,
    records: Records,
    request: Request,
    seat: int,
    rng: np.random.Generator,
) -> Local:
    """Gather what one client's task may see."""
    state = under("state.", request.by_seat.get(seat, {}))
    received = tensors(under("received.", request.shared), records.device)
    return Local(
        study=study,
        seed=torch.initial_seed(),
        model=_in_training(model),
        objective=recipe.objective,
        make_optimizer=recipe.make_optimizer,
        records=records,
        rng=rng,
        round=request.round,
        epochs=study.train.epochs,
        lr=study.train.rate(request.round, request.config.get("lr")),
        config=request.config,
        state=trees.from_arrays(state, records.device) if state else {},
        received={json.loads(key): mean for key, mean in received.items()},
    )


def _in_training(model: nn.Module) -> nn.Module:
    """Put the model in training mode. It mostly is, and `train()` costs as much as a small step."""
    waiting: list[Any] = [model]
    while waiting:
        layer = waiting.pop()
        if not layer.training or getattr(layer.train, "__func__", None) is not nn.Module.train:
            return model.train()
        waiting += [child for child in layer._modules.values() if child is not None]
    return model


def tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def kept_by(local: Local) -> dict[str, NDArray[Any]]:
    """Copy a task's `state` and `send`, which may hold views of the model's own weights."""
    try:
        kept = prefixed("state.", trees.to_arrays(local.state)) if local.state else {}
    except TypeError as error:
        raise InputError(
            f"method.name: `state` holds {error}. It keeps tensors, arrays, numbers and text, in "
            "dicts and lists. Of a model or an optimizer, keep the state_dict()."
        ) from None
    for key, value in local.send.items():
        if not isinstance(key, str | int) or not isinstance(
            value, Tensor | np.ndarray | int | float
        ):
            raise InputError(
                f"method.name: send[{key!r}] = {type(value).__name__} has no mean over clients. "
                "Its keys are text or whole numbers, and its values tensors."
            )
        tensor = torch.as_tensor(value).detach()
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        kept[f"send.{json.dumps(key)}"] = tensor.cpu().numpy().copy()
    return kept


def seed_of(rng: np.random.Generator) -> int:
    """Draw a seed for the model's noise. Spawning leaves `rng` as it was, for the batches."""
    return int(rng.spawn(1)[0].integers(2**32))
