"""Each task's usual losses, from a model's outputs and the labels to one value a record."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedcmi_flwr.data.dataset import Task

RANGES: dict[str, list[float | None]] = {
    "error": [0.0, 1.0],
    "cross_entropy": [0.0, None],
    "squared": [0.0, None],
}


def error(logits: Tensor, y: Tensor) -> Tensor:
    return (_each_class(logits).argmax(-1) != y).to(torch.uint8)


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    log_probabilities = classes_first(_each_class(logits)).log_softmax(-2)
    return -log_probabilities.gather(-2, y.unsqueeze(-2)).squeeze(-2)


def squared(predictions: Tensor, y: Tensor) -> Tensor:
    return (predictions - y).square().sum(-1)


def label_error(logits: Tensor, y: Tensor) -> Tensor:
    """Return the share of a record's labels that are wrong."""
    return ((logits > 0) != (y > 0)).float().mean(-1)


def label_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, y, reduction="none").mean(-1)


def token_error(logits: Tensor, y: Tensor) -> Tensor:
    return _per_record((_each_class(logits).argmax(-1) != y).float(), y)


def token_entropy(logits: Tensor, y: Tensor) -> Tensor:
    log_probabilities = _each_class(logits).log_softmax(-1)
    return _per_record(-log_probabilities.gather(-1, y.clamp(min=0)[..., None]).squeeze(-1), y)


def classes_first(logits: Tensor) -> Tensor:
    """Transpose to [..., class, record], in which a CPU takes a softmax several times as fast."""
    return logits.mT.contiguous()


def _each_class(logits: Tensor) -> Tensor:
    """Give each class a logit. A single one is the second class's, against 0 for the first."""
    return functional.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def _per_record(values: Tensor, y: Tensor) -> Tensor:
    """Average over a record's targets, so that it counts once however long it is."""
    return values.where(y >= 0, 0).flatten(1).sum(1) / (y >= 0).flatten(1).sum(1)


@dataclass(frozen=True)
class Losses:
    stored: dict[str, Callable[[Tensor, Tensor], Tensor]]
    trained: str = "cross_entropy"
    guessing: Callable[[int], float] = math.log  # the trained loss of equal logits for each output
    scores: Callable[[Tensor], Tensor] = lambda logits: _each_class(logits).softmax(-1)
    # What a ledger stores. Probabilities would round to 1, and then tie in AUC.
    logits: Callable[[Tensor], Tensor] = lambda outputs: outputs


BY_TASK: dict[Task, Losses] = {
    "classes": Losses({"error": error, "cross_entropy": cross_entropy}, logits=_each_class),
    "regression": Losses({"squared": squared}, "squared", lambda _: 0.0, lambda values: values),
    "multi-label": Losses(
        {"error": label_error, "cross_entropy": label_entropy},
        guessing=lambda _: math.log(2),
        scores=torch.sigmoid,
    ),
    "next-token": Losses({"error": token_error, "cross_entropy": token_entropy}),
    "segmentation": Losses({"error": token_error, "cross_entropy": token_entropy}),
}
