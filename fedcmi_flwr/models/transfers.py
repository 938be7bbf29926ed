"""Copies between the host and a GPU. A plain copy would wait for all the work that is queued."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Return the values on a device. They are not copied if they are there already."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    pins = device.type == "cuda" and tensor.is_cpu
    return (tensor.pin_memory() if pins else tensor).to(device, non_blocking=True)


def upload_all(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Upload many small arrays of one type in one copy."""
    if device.type == "cpu" or not arrays:
        return list(map(torch.from_numpy, arrays))
    flat = upload(np.concatenate(arrays, axis=None), device)
    parts = flat.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def download(tensor: Tensor) -> NDArray[Any]:
    """Start a copy to the host, to be read only after `wait`. bfloat16 becomes float32."""
    tensor = tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach()
    if tensor.is_cpu:
        return tensor.numpy()
    return tensor.contiguous().to("cpu", non_blocking=True).numpy()


def wait(device: torch.device) -> None:
    """Return once the device has done all that was asked of it."""
    if device.type != "cpu":
        torch.zeros((), device=device).item()


def on_host(values: NDArray[Any] | Tensor) -> NDArray[Any]:
    """Return the values as an array, at once."""
    return values.cpu().numpy() if isinstance(values, Tensor) else values


def are_finite(vectors: Sequence[NDArray[Any] | Tensor]) -> list[bool]:
    """Tell of each vector whether all its values are finite, with at most one wait."""
    flags = [vector.isfinite().all() for vector in vectors if isinstance(vector, Tensor)]
    on_device = iter(torch.stack(flags).tolist() if flags else ())
    return [
        next(on_device) if isinstance(vector, Tensor) else bool(np.isfinite(vector).all())
        for vector in vectors
    ]
