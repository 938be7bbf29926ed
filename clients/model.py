"""A node's one copy of a model, which every task finds as it was built."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.global_state import reseed, seeded
from fedcmi_flwr.models.layout import Kind, Layout, write
from fedcmi_flwr.models.snapshot import Snapshot, are_identical


class FrozenChangedError(InputError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"model.name: training changed {', '.join(names[:3])}, which the model was built "
            "with as frozen. Build it with requires_grad on whatever is ever trained."
        )
        self.names = names


class NodeModel:
    """A model that tasks take in turn. `personal` and `moving` are as for `Layout.of`."""

    def __init__(
        self,
        module: nn.Module,
        personal: Collection[str],
        moving: Collection[str],
        device: torch.device,
    ) -> None:
        self.module, self.device = module.to(device), device
        self.layout = Layout.of(module, personal, moving)
        sent: tuple[Kind, ...] = ("shared", "personal")
        self.built = {kind: self.layout.read(module, kind) for kind in sent}
        self._shared, self._personal, self._frozen = (
            self.layout.tensors(module, kind) for kind in ("shared", "personal", "frozen")
        )
        # Only a copy shows every change: torch does not count writes through `.data`.
        self._frozen_copies = [tensor.detach().clone() for tensor in self._frozen]
        # `built` is float32, and so cannot put these back.
        doubles = [t for t in (*self._shared, *self._personal) if t.dtype == torch.float64]
        self._doubles = [(tensor, tensor.detach().clone()) for tensor in doubles]
        self._layers = list(module.modules())
        written = (*self._shared, *self._personal, *self._frozen)
        self.snapshot = Snapshot(module, but_not_values_of=written)
        self._check_mode()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leave the model as it was built: a factory may give the same object to all who ask."""
        try:
            with seeded(0, self.device):
                yield
        finally:
            self.snapshot.restore()
            self._write(self.built["shared"], self.built["personal"])
            self._restore_from_copies()

    @contextmanager
    def task(self, shared: Tensor, personal: Tensor | None, seed: int) -> Iterator[nn.Module]:
        """Give the borrowed model with these weights, and with noise from the seed alone.

        Weights go in and come out in training mode, since a layer may rewrite its weights when
        its mode changes, as LoRA's do that merge their adapters.

        Raises:
            FrozenChangedError: The task changed a weight that does not travel.
        """
        self.snapshot.restore()
        self._enter_training_mode()
        self._write(shared, self.built["personal"] if personal is None else personal)
        self.snapshot.reseed(seed)
        reseed(seed, self.device)
        with torch.enable_grad():
            yield self.module
        self._enter_training_mode()
        if changed := self._changed_frozen():
            raise FrozenChangedError(changed)

    def _enter_training_mode(self) -> None:
        if not all(layer.training for layer in self._layers):
            self.module.train()

    def _check_mode(self) -> None:
        """Refuse a model whose weights, as built, are not those of training mode."""
        if all(layer.training for layer in self._layers):
            return
        with self.borrowed():
            self.module.train()
            is_same = all(
                are_identical(self.layout.read(self.module, kind), weights)
                for kind, weights in self.built.items()
            )
            if not is_same or self._changed_frozen():
                raise InputError(
                    "model.name: the model is built in eval mode, and train() changes its "
                    "weights. Return model.train()."
                )

    def _write(self, shared: Tensor, personal: Tensor) -> None:
        write(self._shared, shared)
        if self._personal:
            write(self._personal, personal)

    def _changed_frozen(self) -> list[str]:
        """Name the frozen weights that have other values or a gradient, or were so replaced."""
        current = dict(self.module.named_parameters()) if self._frozen else {}
        changed = []
        names = self.layout.names("frozen")
        for name, built, copy in zip(names, self._frozen, self._frozen_copies, strict=True):
            tensor = current.get(name, built)
            if tensor.grad is not None or not are_identical(tensor, copy):
                changed.append(name)
        return changed

    @torch.no_grad()
    def _restore_from_copies(self) -> None:
        frozen = zip(self._frozen, self._frozen_copies, strict=True)
        for tensor, copy in (*frozen, *self._doubles):
            if not are_identical(tensor, copy):
                tensor.copy_(copy)
