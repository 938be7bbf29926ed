"""The weights that a user's training function returns, which then stand for the client's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError

_HOLDERS = (nn.Module, Mapping, tuple, list)


def load_returned(model: nn.Module, returned: Any, key: str) -> None:
    """Put returned weights into the model. Anything else, such as a loss, is left aside.

    Args:
        returned: A module, a whole or partial state dict, or a list of all its arrays. It may
            be inside a tuple, list or dict, beside metrics.
        key: The study key that names the function, for messages.
    """
    if returned is model or not isinstance(returned, _HOLDERS):
        return
    state = model.state_dict()
    candidates = list(_state_dicts(returned, model, state))
    sets = [_tensors(candidate, state, key) for candidate in candidates]
    if len(sets) == 1 and sets[0]:
        model.load_state_dict(sets[0], strict=False)
    elif any(not torch.equal(part[name], state[name]) for part in sets for name in part):
        raise InputError(
            f"{key}: the function returns {len(sets)} sets of weights. Return only those that "
            "the client ends with."
        )


def _state_dicts(
    returned: Any, model: nn.Module, state: Mapping[str, Any]
) -> Iterator[Mapping[str, Any]]:
    """Yield each set of weights in what a function returned."""
    if isinstance(returned, nn.Module):
        # A wrapper such as torch.compile's holds the model itself, as does a part of it.
        is_shared = model in returned.modules() or returned in model.modules()
        yield {} if is_shared else returned.state_dict()
    elif hasattr(returned, "to_torch_state_dict"):  # Flower's ArrayRecord
        yield returned.to_torch_state_dict()
    elif isinstance(returned, Mapping):
        if any(_names_a_tensor(name, value, state) for name, value in returned.items()):
            yield returned
        else:
            yield from _state_dicts(tuple(returned.values()), model, state)
    elif isinstance(returned, tuple | list):
        if weights := _named_in_order(returned, model, state):
            yield weights
            return
        for part in returned:
            yield from _state_dicts(part, model, state)


def _names_a_tensor(name: Any, value: Any, state: Mapping[str, Any]) -> bool:
    """Tell whether an entry is a state dict's, perhaps with a wrapper's prefix, and no metric."""
    if not isinstance(name, str) or not isinstance(value, Tensor | np.ndarray) or not value.ndim:
        return False
    return name in state or name.partition(".")[2] in state


def _named_in_order(arrays: Any, model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Name a list that has the shapes of the state dict or the parameters, as NumPyClient's has."""
    shapes = [getattr(array, "shape", None) for array in arrays]
    for named in state, dict(model.named_parameters()):
        if shapes == [getattr(tensor, "shape", ()) for tensor in named.values()]:
            return dict(zip(named, arrays, strict=True))
    return {}


def _tensors(weights: Mapping[str, Any], state: Mapping[str, Any], key: str) -> dict[str, Tensor]:
    """Return the weights as tensors like the model's."""
    tensors = {}
    for name, value in weights.items():
        if name in state and not isinstance(state[name], Tensor):  # a layer's extra state
            continue
        if name not in state or getattr(value, "shape", None) != state[name].shape:
            raise InputError(
                f"{key}: the function returns weights with `{name}`, which the model lacks or has "
                "in another shape. Return a module or a state dict like the model's, or nothing."
            )
        tensor = torch.as_tensor(value).detach().to(state[name])
        if not tensor.is_set_to(state[name]):
            tensors[name] = tensor.clone()  # it may be another of the model's
    return tensors
