"""A node's one copy of a model, which every task finds as it was built."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.global_state import reseed, seeded
from fedcmi_flwr.models.layout import Layout, Writer
from fedcmi_flwr.models.snapshot import Snapshot, are_identical, differs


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
        self.layout = layout = Layout.of(module, personal, moving)
        self.weights, self.personal = layout.read(module), layout.read(module, "personal")
        shared, kept = layout.tensors(module, "shared"), layout.tensors(module, "personal")
        self._write_shared, self._write_personal = Writer(shared), Writer(kept)
        self._frozen = layout.tensors(module, "frozen")
        # Only a copy shows every change, since torch does not count writes through `.data`.
        # And only a copy can put back float64, since the vectors are float32.
        doubles = [t for t in shared + kept if t.dtype == torch.float64]
        self._copies = [(tensor, tensor.detach().clone()) for tensor in self._frozen + doubles]
        # Which frozen weights a task has changed. To ask a GPU after each would hold it up.
        self._changed = torch.zeros(len(self._frozen), dtype=torch.bool, device=device)
        self._snapshot = Snapshot(module, shared + kept + self._frozen)
        self._layers = list(module.modules())
        trains = {getattr(layer.train, "__func__", None) for layer in self._layers}
        self._overrides_train = trains != {nn.Module.train}
        if not all(layer.training for layer in self._layers):
            self._check_training_mode()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leave the model as it was built: a factory may give the same object to all who ask.

        Raises:
            FrozenChangedError: A task changed a weight that does not travel.
        """
        try:
            with seeded(0, self.device):
                yield
            if changed := self._changed_frozen():
                raise FrozenChangedError(changed)
        finally:
            self._changed.zero_()
            self._snapshot.restore()
            self._write_shared(self.weights)
            self._write_personal(self.personal)
            for tensor, copy in self._copies:
                if not (tensor.is_cpu and are_identical(tensor, copy)):
                    tensor.data.copy_(copy)

    @contextmanager
    def task(
        self, weights: Tensor | None = None, personal: Tensor | None = None, seed: int = 0
    ) -> Iterator[nn.Module]:
        """Give the borrowed model with these weights or its first, and noise from the seed alone.

        Weights go in and come out in training mode, since a layer may rewrite its weights when
        its mode changes, as LoRA's do that merge their adapters.
        """
        self._snapshot.restore()
        self._enter_training_mode()
        self._write_shared(self.weights if weights is None else weights)
        self._write_personal(self.personal if personal is None else personal)
        self._snapshot.reseed(seed)
        reseed(seed, self.device)
        with torch.enable_grad():
            yield self.module
        self._enter_training_mode()
        self._watch_frozen()

    def _enter_training_mode(self) -> None:
        # It is mostly in that mode already, and `train()` costs as much as a small step.
        if self._overrides_train or not all(layer.training for layer in self._layers):
            self.module.train()

    def _check_training_mode(self) -> None:
        """Refuse a model whose weights, as built, are not those of training mode."""
        with self.borrowed():
            self.module.train()
            after = [self.layout.read(self.module), self.layout.read(self.module, "personal")]
            self._watch_frozen()
            is_same = all(map(are_identical, after, (self.weights, self.personal)))
            if not is_same or self._changed_frozen():
                raise InputError(
                    "model.name: the model is built in eval mode, and train() changes its "
                    "weights. Return model.train()."
                )

    def _watch_frozen(self) -> None:
        """Mark the frozen weights that have other values or a gradient, or were so replaced."""
        if not self._frozen:
            return
        current, flags = dict(self.module.named_parameters()), []
        for name, (built, copy) in zip(self.layout.names("frozen"), self._copies, strict=False):
            tensor = current.get(name, built)
            flags.append(differs(copy, tensor) | (tensor.grad is not None))
        self._changed |= torch.stack(flags)

    def _changed_frozen(self) -> list[str]:
        flags = self._changed.tolist() if self._frozen else []
        return list(compress(self.layout.names("frozen"), flags))
