"""Augmenting training batches: by a user's function, or as the CIFAR-10 pipeline does."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.models.builtin import CROP
from fedcmi_flwr.models.transfers import upload
from fedcmi_flwr.study.keys import Study

BRIGHTNESS = 0.25
CONTRAST = (0.2, 1.8)


def is_augmented(study: Study) -> bool:
    """Tell whether a study's training batches are augmented."""
    return study.model.name == "cifar-cnn" and study.train.augment


def transformed(x: Tensor, transform: Callable[[Tensor], Tensor], study: Study) -> Tensor:
    """Apply data.transform. Under record-level privacy it sees one record at a time."""
    parts = x.split(1) if study.privacy.level == "record" else [x]
    results = [transform(part) for part in parts]
    for part, result in zip(parts, results, strict=True):
        if not isinstance(result, Tensor) or result.shape[:1] != part.shape[:1]:
            raise InputError(
                f"data.transform: it gets a batch's inputs, of shape {tuple(part.shape)}, and must "
                "return one tensor with as many records, in the same order"
            )
    return torch.cat(results)


def augment(x: Tensor, rngs: list[np.random.Generator]) -> Tensor:
    """Crop, flip, and vary the brightness and contrast of [task, record, C, H, W] in [0, 1]."""
    uniforms = np.concatenate([rng.random((x.shape[1], 5)) for rng in rngs])
    top, left, flip, brightness, contrast = upload(uniforms, x.device).unbind(1)
    images = x.flatten(0, 1)
    windows = images.unfold(2, CROP, 1).unfold(3, CROP, 1)
    every = torch.arange(len(images), device=x.device)
    images = windows[every, :, (top * windows.shape[2]).long(), (left * windows.shape[3]).long()]

    def per_image(values: Tensor) -> Tensor:
        return values.float().view(-1, 1, 1, 1)

    images = torch.where(per_image(flip) < 0.5, images.flip(-1), images)
    images = images + per_image(BRIGHTNESS * (2 * brightness - 1))
    mean = images.mean(dim=(2, 3), keepdim=True)
    factor = per_image(CONTRAST[0] + contrast * (CONTRAST[1] - CONTRAST[0]))
    return (mean + (images - mean) * factor).clamp(0, 1).unflatten(0, x.shape[:2])
