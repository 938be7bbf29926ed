"""A few numbers that tell two untrained models apart, and agree from one processor to another.

Code has digests. This notices what they cannot: a replaced checkpoint, or a changed library.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.helpers.generators import seeded
from fedcmi_flwr.models.objective import TaskLosses
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.models.snapshot import Snapshot

TOLERANCE = 1e-3
LOOSE = 1e-2  # after training, which magnifies rounding


@torch.no_grad()
def fingerprint(model: nn.Module, schema: Schema) -> list[float]:
    """A projection and the norm of some of its parameters, and of its outputs on fixed records."""
    parameters, outputs = sample(model.parameters(), 256), torch.zeros(0)
    snapshot = Snapshot(model, but_not_values_of=model.parameters())
    snapshot.reseed(0)
    # A model that is only ever called by the user's own losses need not take our call.
    with suppress(Exception, SystemExit), seeded(0):
        batch = Records.made_up(schema, 4).take(np.arange(4))
        outputs = sample([TaskLosses(schema, "").outputs(model.eval(), batch)], 256)
    snapshot.restore()
    return summary(parameters) + summary(outputs)


def summary(values: Tensor) -> list[float]:
    values = values.cpu().double().nan_to_num(0, 0, 0)
    return [float(values @ torch.arange(len(values)).double().cos()), float(values.norm())]


def agree(one: Sequence[float], other: Sequence[float], tolerance: float = TOLERANCE) -> bool:
    """Whether they are one model's, or either is unknown."""
    if not one or not other:
        return True
    norms = np.repeat(np.maximum(one[1::2], other[1::2]), 2)
    return bool((np.abs(np.subtract(one, other)) <= tolerance * norms).all())


def sample(tensors: Iterable[Tensor], each: int) -> Tensor:
    """About so many values of each tensor."""
    flat = (tensor.detach().reshape(-1) for tensor in tensors)
    parts = [own[:: len(own) // each | 1].float() for own in flat]
    return torch.cat(parts) if parts else torch.zeros(0)


def exact_digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
