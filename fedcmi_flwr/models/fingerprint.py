"""Exact hashes of what users' code builds and computes.

They notice what the hash of the code cannot: a replaced checkpoint, a settings file that the code
reads, or a changed library. Processors round differently, so the hash of a computation is filed
under the arithmetic that made it, and is compared only where that is the same.
"""

import functools
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.backends.cpu import get_cpu_capability

from fedcmi_flwr.data.dataset import Schema
from fedcmi_flwr.helpers.digests import tensor_digest, text_digest
from fedcmi_flwr.helpers.global_state import seeded
from fedcmi_flwr.models.objective import TaskLosses
from fedcmi_flwr.models.records import Records
from fedcmi_flwr.models.snapshot import Snapshot

Fingerprint = dict[str, str]  # hashes, by what they are of
_SENT = "tensors that are sent"
_MOST_RECORDED = 2**18  # outputs in a file, unless one record has more


def fingerprint(model: nn.Module, schema: Schema) -> Fingerprint:
    """Hash an untrained model's layers, all its tensors, and its outputs on fixed records."""
    saved = model.state_dict().keys()
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    sent = {name for name, parameter in parameters.items() if parameter.requires_grad}
    sent |= buffers.keys() & saved
    tensors = parameters | buffers
    shapes = [(name, tuple(tensor.shape), name in sent) for name, tensor in tensors.items()]
    hashes = {
        "layers": text_digest(f"{[type(layer).__name__ for layer in model.modules()]} {shapes}"),
        _SENT: tensor_digest(tensors[name] for name in tensors if name in sent),
        "tensors that stay": tensor_digest(tensors[name] for name in tensors if name not in sent),
    }
    # A factory may give layers again that a node of this process has moved to a GPU.
    if all(tensor.is_cpu for tensor in tensors.values()):
        with one_thread():
            hashes |= computed_here("outputs", tensor_digest([_fixed_outputs(model, schema)]))
    return hashes


def computed_here(subject: str, digest: str) -> Fingerprint:
    """File the hash of a computation under this process's arithmetic."""
    return {f"{subject} on {_arithmetic()}": digest}


def agree(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Return whether all the hashes that both have are equal."""
    return all(one[part] == other[part] for part in one.keys() & other.keys())


def agree_on_node(built: Mapping[str, str], planned: Mapping[str, str]) -> bool:
    """Return whether a node has built the server's model, but for what the server sends it."""
    return agree({part: digest for part, digest in built.items() if part != _SENT}, planned)


def record_outputs(model: nn.Module, schema: Schema) -> dict[str, NDArray[Any]]:
    """Return the arrays by which a trained model's file recognizes the model."""
    with one_thread():
        outputs, arithmetic = _fixed_outputs(model, schema), _arithmetic()
    records = max(1, _MOST_RECORDED // max(1, outputs[:1].numel()))
    return {"outputs": outputs[:records].float().numpy(), "arithmetic": np.array(arithmetic)}


def gives_recorded_outputs(
    model: nn.Module,
    schema: Schema,
    arrays: Mapping[str, NDArray[Any]],
    description: Mapping[str, Any],
) -> bool:
    """Return whether a model gives every output that a file's `arrays` hold.

    They must be equal to the bit where the arithmetic is the same, and elsewhere but for rounding.
    """
    if not all(parameter.is_cpu for parameter in model.parameters()):
        return True  # the records are on the CPU
    with one_thread():
        outputs = _fixed_outputs(model, schema).float().numpy()
        is_exact = str(arrays.get("arithmetic")) == _arithmetic()
    if "outputs" in arrays:
        recorded = arrays["outputs"]
        outputs = outputs[: len(recorded)]
    else:  # files of release 0.1 hold only a projection and the norm of some outputs
        recorded = np.trim_zeros(np.array(description.get("fingerprint", [])[2:]), "b")
        some = np.nan_to_num(outputs.ravel()[:: outputs.size // 256 | 1], posinf=0, neginf=0)
        outputs = np.array([some @ np.cos(np.arange(len(some))), np.linalg.norm(some)])
    if not recorded.size:
        return True
    types = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
    epsilon = max(torch.finfo(dtype).eps for dtype in {torch.float32, *types})
    scale = np.abs(recorded[np.isfinite(recorded)]).max(initial=0)
    rounding = 0 if is_exact else epsilon**0.5 * scale
    return outputs.shape == recorded.shape and np.allclose(outputs, recorded, 0, rounding, True)


@torch.no_grad()
def _fixed_outputs(model: nn.Module, schema: Schema) -> Tensor:
    """Return a model's outputs on four made-up records, and leave it as it was.

    They are empty for a model that only the user's own losses know how to call.
    """
    snapshot, outputs = Snapshot(model), torch.zeros(0)
    snapshot.reseed(0)
    with suppress(Exception, SystemExit), seeded(0):
        batch = Records.made_up(schema, 4).head(4)
        outputs = TaskLosses(schema, "").outputs(model.eval(), batch).clone()
    snapshot.restore()
    return outputs


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread, so that the last bits do not depend on how many there are."""
    threads = torch.get_num_threads()
    if threads == 1:  # setting it empties oneDNN's cache
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _arithmetic() -> str:
    """Hash all that decides how this process rounds. A product shows its precision settings."""
    values = torch.arange(128 * 128).reshape(128, 128).sin()
    product = tensor_digest([values @ values])
    versions = f"{torch.__version__} {np.__version__}"
    return text_digest(f"{versions} {_processor()} {torch.get_num_threads()} {product}")


@functools.cache
def _processor() -> str:
    details = []
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        details = re.findall(r"^(?:model name|flags|CPU part|Features)\s*:.*", first, re.MULTILINE)
    return f"{platform.system()} {platform.machine()} {get_cpu_capability()} {details}"
