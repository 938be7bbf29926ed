"""Short hashes of text, files and tensors."""

import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def tensor_digest(tensors: Iterable[Any]) -> str:
    """Hash the type, shape and every bit of each tensor."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor_bytes(tensor).cpu().numpy().data)
    return digest.hexdigest()[:16]


def tensor_bytes(tensor: Any) -> Any:
    """Return a tensor's values as a flat tensor of bytes, which is a view if it can be."""
    torch = sys.modules["torch"]  # which whoever has a tensor has imported
    tensor = tensor.detach()
    if tensor.is_meta:
        return torch.zeros(0, dtype=torch.uint8)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return torch.cat([tensor_bytes(sparse.indices()), tensor_bytes(sparse.values())])
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)
