"""What becomes of each of a model's tensors, and those of one kind as one float32 vector."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from operator import attrgetter
from typing import Literal, Self, get_args

import torch
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError

# Shared tensors travel and are aggregated. Personal ones are each client's own. Frozen ones stay
# at home. The rest is scratch: every task finds it as the model was built.
Kind = Literal["shared", "personal", "frozen", "scratch"]
_EXACT_INTEGERS = 2**24
_BY_CLASS = "class:"


@dataclass(frozen=True)
class Layout:
    """Tensors by name: trainable parameters first, then other parameters, then buffers."""

    kinds: Mapping[str, Kind]
    shapes: Mapping[str, tuple[int, ...]]
    trainable: tuple[str, ...]

    @classmethod
    def of(
        cls, model: nn.Module, personal: Collection[str] = (), moving: Collection[str] = ()
    ) -> Self:
        """Decide the kind of each of a model's tensors.

        Args:
            personal: Patterns of names, such as "head.*".
            moving: Parameters that change without a gradient, as a running average does.
        """
        parameters, saved = dict(model.named_parameters()), model.state_dict().keys()
        trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        if not trainable:
            raise InputError("model.name: the model has no trainable parameters")

        personal_names = matching(model, personal)

        def kind(name: str) -> Kind:
            if name in parameters and name not in trainable and name not in moving:
                return "frozen"
            if name in personal_names:
                return "personal"
            return "shared" if name in saved or name in parameters else "scratch"

        tensors = trainable | parameters | dict(model.named_buffers())
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        layout = cls({name: kind(name) for name in tensors}, shapes, tuple(trainable))
        for pattern in personal:
            if matching(model, [pattern]).isdisjoint(layout.names("personal")):
                raise InputError(
                    f"model.personal: {pattern!r} matches no tensor that training changes. Those "
                    f"are {', '.join(layout.names('shared', 'personal')[:40])}."
                )
        for name in layout.names("shared", "personal"):
            _check_averageable(name, tensors[name])
        return layout

    def names(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind in kinds]

    def sizes(self, *kinds: Kind) -> list[int]:
        return [math.prod(self.shapes[name]) for name in self.names(*kinds)]

    def size(self, *kinds: Kind) -> int:
        return sum(self.sizes(*kinds))

    def split(self, vectors: Tensor) -> dict[str, Tensor]:
        """View shared weights [row, weight] as tensors [row, ...], by name."""
        pairs = zip(self.names("shared"), vectors.split(self.sizes("shared"), dim=1), strict=True)
        return {name: part.view(len(vectors), *self.shapes[name]) for name, part in pairs}

    @cached_property
    def optimized(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the shared trainable parameters, which open the shared vector."""
        return {name: self.shapes[name] for name in self.trainable if self.kinds[name] == "shared"}

    @property
    def optimized_size(self) -> int:
        return sum(map(math.prod, self.optimized.values()))

    def tensors(self, model: nn.Module, kind: Kind) -> list[Tensor]:
        """Look up the tensors of one kind anew, since a layer may replace a buffer."""
        return [get(model) for get in self._getters[kind]]

    @cached_property
    def _getters(self) -> dict[Kind, list[Callable[[nn.Module], Tensor]]]:
        return {kind: list(map(attrgetter, self.names(kind))) for kind in get_args(Kind)}

    def read(self, model: nn.Module, kind: Kind = "shared") -> Tensor:
        """Return the model's tensors of one kind as a new vector."""
        parts = [tensor.detach().flatten() for tensor in self.tensors(model, kind)]
        if not parts:
            return next(model.parameters()).new_zeros(0).float()
        # A factory may give layers again that a node of this process has moved to a GPU.
        like = parts[0].device, torch.float32
        return torch.cat([p if (p.device, p.dtype) == like else p.to(*like) for p in parts])


def matching(model: nn.Module, patterns: Collection[str]) -> set[str]:
    """Return the names of the tensors that the patterns select. A tied one goes by its first.

    A pattern is for tensors' names, or as "class:BatchNorm" for the classes of layers.
    """
    if not patterns:
        return set()
    tensors = list(_named_tensors(model))
    selected = {id(t) for name, t in tensors if any(fnmatchcase(name, p) for p in patterns)}
    classes = [p.removeprefix(_BY_CLASS) for p in patterns if p.startswith(_BY_CLASS)]
    for layer in model.modules() if classes else ():
        # Bases count, so that BatchNorm (torch's _BatchNorm) stands for all of its kinds.
        kind = getattr(nn, getattr(layer, "original_name", ""), type(layer))  # before TorchScript
        names = [base.__name__.lstrip("_") for base in kind.__mro__]
        if any(fnmatchcase(name, pattern) for name in names for pattern in classes):
            selected |= {id(tensor) for _, tensor in _named_tensors(layer)}
    first_names = {id(tensor): name for name, tensor in reversed(tensors)}
    return {first_names[identity] for identity in selected}


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


class Writer:
    """Copies a vector's values into some tensors, rounded for those of integers."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors]
        self._vector: Tensor | None = None  # the latest, which a run's tasks all start from
        self._parts: list[Tensor] = []

    def __call__(self, vector: Tensor) -> None:
        if not self._tensors:
            return
        if vector is not self._vector:
            self._vector, parts = vector, vector.split([t.numel() for t in self._tensors])
            self._parts = [
                (part if tensor.is_floating_point() else part.round()).view(tensor.shape)
                for tensor, part in zip(self._tensors, parts, strict=True)
            ]
        torch._foreach_copy_(self._tensors, self._parts)


def write(tensors: list[Tensor], vector: Tensor) -> None:
    """Copy a vector's values into the tensors, once."""
    Writer(tensors)(vector)


def _check_averageable(name: str, tensor: Tensor) -> None:
    if tensor.is_complex():
        raise InputError(f"model.name: {name} is complex. Store it with torch.view_as_real.")
    most = math.inf if tensor.is_floating_point() else _EXACT_INTEGERS
    if not (tensor.detach().double().abs() < most).all():
        raise InputError(
            f"model.name: {name} holds NaN, infinity or integers above 2**24, which cannot be "
            "averaged. Register such a buffer with persistent=False."
        )
