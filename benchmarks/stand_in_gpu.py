"""A stand-in for a GPU: torch's meta device, whose values are computed on the CPU behind it.

Like a GPU, it refuses an operation on tensors of both devices, and a copy that does not block
arrives only at the next wait. It shows nothing of CUDA's kernels, memory or speed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fedcmi_flwr.clients.devices import Gpus

DEVICE = torch.device("meta")
COPIES = "_to_copy", "copy_"
TAKES_HOST_INDICES = "index", "index_put", "index_put_", "_index_put_impl_"
READS = "_local_scalar_dense", "equal", "allclose", "nonzero", "_unique2"


@dataclass
class Counts:
    operations: int = 0  # on the device, views aside
    waits: int = 0  # of the host, for all the work before
    uploads: int = 0
    moved: int = 0  # bytes, both ways


class StandInGpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self._memory = WeakIdKeyDictionary()  # for each storage of the device, one on the CPU
        self._arriving: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = dict(kwargs or {}), func.overloadpacket.__name__
        given = [part for part in tree_leaves((args, kwargs)) if isinstance(part, Tensor)]
        there = [tensor for tensor in given if tensor.device == DEVICE]
        target = kwargs.get("device") or (DEVICE if there else None)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or not (there or target == DEVICE):
            return func(*args, **kwargs)
        if kind == "is_set_to":
            return len(there) == 2 and func(*map(self._values, there))

        blocks = not (kwargs.get("non_blocking") or (kind == "copy_" and any(args[2:])))
        if kind in COPIES:
            source = args[kind == "copy_"]
            target = args[0].device if kind == "copy_" else target
            if source.device != target:
                self._count_copy(source, target, blocks=blocks)
        elif host := [tensor for tensor in given if tensor.device != DEVICE and tensor.ndim]:
            if kind not in TAKES_HOST_INDICES or args[0].device != DEVICE:
                raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
            self._count_copy(host[0], DEVICE, blocks=True)
        elif kind in READS:
            self._wait()
        self.counts.operations += 1

        values = {id(tensor): self._values(tensor) for tensor in there}
        inputs = {id(values[id(tensor)]): tensor for tensor in there}
        args, kwargs = tree_map_only(Tensor, lambda t: values.get(id(t), t), (args, kwargs))
        result = func(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
        if target == DEVICE:
            return tree_map_only(
                Tensor, lambda t: inputs[id(t)] if id(t) in inputs else self._placed(t), result
            )
        if not blocks:
            self._arriving.append((result, result.clone()))
            result.fill_(float("nan") if result.is_floating_point() else 1)
        return result

    def _count_copy(self, source: Tensor, target: torch.device, *, blocks: bool) -> None:
        self.counts.moved += source.nbytes
        self.counts.uploads += target == DEVICE
        if blocks:
            self._wait()

    def _wait(self) -> None:
        self.counts.waits += 1
        while self._arriving:
            torch.Tensor.copy_(*self._arriving.pop())

    def _values(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._memory:
            self._memory[storage] = torch.UntypedStorage(storage.nbytes())
        place: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._memory[storage], *place)

    def _placed(self, values: Tensor) -> Tensor:
        storage = torch.UntypedStorage(values.untyped_storage().nbytes(), device=DEVICE)
        self._memory[storage] = values.untyped_storage()
        place: Any = values.storage_offset(), values.shape, values.stride()
        return torch.empty(0, dtype=values.dtype, device=DEVICE).set_(storage, *place)


@contextmanager
def stand_in_gpu(memory: int = 2**33) -> Iterator[StandInGpu]:
    """Have fedcmi find this device, with so many bytes free, in place of a GPU."""
    make = torch.tensor

    def tensor(data: Any, device: Any = None, **more: Any) -> Tensor:
        return make(data, **more).to(device)  # torch would drop the values

    replacements = {
        "fedcmi_flwr.clients.devices.usable_gpus": lambda: Gpus(1),
        "fedcmi_flwr.clients.preflight.usable_gpus": lambda: Gpus(1),
        "fedcmi_flwr.clients.devices.Gpus.device": property(
            lambda gpus: DEVICE if gpus.count else torch.device("cpu")
        ),
        "fedcmi_flwr.engines.local.can_fork": lambda: False,
        "fedcmi_flwr.clients.methods.private.Generator": lambda _: torch.Generator(),
        "torch.cuda.mem_get_info": lambda: (memory, 2 * memory),
        "torch.cuda.get_device_name": lambda: "a stand-in",
        "torch.autocast": lambda *_, **__: nullcontext(),
        "torch.Tensor.is_meta": property(lambda _: False),
        "torch.tensor": tensor,
    }
    with ExitStack() as undo:
        for name, replacement in replacements.items():
            undo.enter_context(mock.patch(name, replacement))
        yield undo.enter_context(StandInGpu())
