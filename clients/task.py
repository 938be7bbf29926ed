"""From a request to what one task sees, and from what it leaves to arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcmi_flwr.clients.methods.local import Local
from fedcmi_flwr.clients.recipe import Recipe
from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.nesting import under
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
    return Local(
        study=study,
        model=model.train(),
        objective=recipe.objective,
        make_optimizer=recipe.make_optimizer,
        records=records,
        rng=rng,
        round=request.round,
        epochs=study.train.epochs,
        lr=study.train.rate(request.round, request.config.get("lr")),
        config=request.config,
        state=tensors(under("state.", request.by_seat.get(seat, {})), records.device),
        received=tensors(under("received.", request.shared), records.device),
    )


def tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def arrays(kept: Mapping[Any, Any], name: str) -> dict[str, NDArray[Any]]:
    """Copies of `state` or `send`, which may hold views of the model's own weights."""
    found = {}
    for key, value in kept.items():
        if not isinstance(key, str) or not isinstance(value, Tensor | int | float):
            raise InputError(
                f"method.name: {name}[{key!r}] is a {type(value).__name__}, and `{name}` holds "
                "tensors under names. Keep a model's weights with a name for each."
            )
        tensor = torch.as_tensor(value).detach()
        tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        found[f"{name}.{key}"] = tensor.cpu().numpy().copy()
    return found


def seed_of(rng: np.random.Generator) -> int:
    """For the model's own noise. Spawning leaves `rng` as it was, for the batches."""
    return int(rng.spawn(1)[0].integers(2**32))
