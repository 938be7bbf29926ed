"""A node's one copy of a model, which every task finds as it was built."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedcmi_flwr.errors import InputError
from fedcmi_flwr.helpers.generators import reseed, seeded
from fedcmi_flwr.models.fingerprint import sample
from fedcmi_flwr.models.layout import Layout, write
from fedcmi_flwr.models.snapshot import Snapshot


class FrozenChangedError(InputError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"model.name: training changed {', '.join(names[:3])}, which the model was built "
            "with as frozen. Build it with requires_grad on whatever is ever trained."
        )
        self.names = names


class NodeModel:
    def __init__(
        self,
        module: nn.Module,
        personal: Collection[str],
        moving: Collection[str],
        device: torch.device,
    ) -> None:
        self.module, self.device = module.to(device), device
        self.layout = Layout.of(module, personal, moving)
        self.built = {kind: self.layout.read(module, kind) for kind in ("shared", "personal")}
        self._shared, self._personal, self._frozen = (
            self.layout.tensors(module, kind) for kind in ("shared", "personal", "frozen")
        )
        # Frozen weights are too large to copy, so a few values of each stand guard.
        self._guards = [sample([own], 16).clone() for own in self._frozen]
        written = (*self._shared, *self._personal, *self._frozen)
        self.snapshot = Snapshot(module, but_not_values_of=written)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Leave it as it was built: a factory may give the same object to all who ask."""
        try:
            with seeded(0, self.device):
                yield
        finally:
            self._set(self.built["shared"], self.built["personal"])

    @contextmanager
    def task(self, shared: Tensor, personal: Tensor | None, seed: int) -> Iterator[nn.Module]:
        """While it is borrowed: the model with these weights, and noise from the seed alone."""
        self._set(shared, self.built["personal"] if personal is None else personal)
        self.snapshot.reseed(seed)
        reseed(seed, self.device)
        with torch.enable_grad():
            yield self.module
        frozen = zip(self.layout.names("frozen"), self._frozen, self._guards, strict=True)
        if changed := [name for name, own, guard in frozen if _has_changed(own, guard)]:
            raise FrozenChangedError(changed)

    def _set(self, shared: Tensor, personal: Tensor) -> None:
        self.snapshot.restore()
        write(self._shared, shared)
        if self._personal:
            write(self._personal, personal)


def _has_changed(parameter: Tensor, guard: Tensor) -> bool:
    same = torch.allclose(sample([parameter], 16), guard, rtol=0, atol=0, equal_nan=True)
    return parameter.grad is not None or not same
