"""Helpers for dicts of named tensors, such as a network's weights or a site's state."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fedsift.core.lazy_rows import Rows

Tensors = dict[str, Tensor]
"""Tensors by name. They are on the CPU, unless a function says otherwise."""


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors, each named ``prefix.name``."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors whose names start with ``prefix.``, without it."""
    start = f"{prefix}."
    return {
        name.removeprefix(start): tensor
        for name, tensor in tensors.items()
        if name.startswith(start)
    }


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """Return all values as one vector, on which a GPU needs one kernel in place of many."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten_tensors(vector: Tensor, shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Undo `flatten_tensors`: return views of the vector, with these names and shapes."""
    parts = vector.split([math.prod(shape) for shape in shapes.values()])
    pairs = zip(shapes.items(), parts, strict=True)
    return {name: part.view(tuple(shape)) for (name, shape), part in pairs}


def on_cpu(tensors: Tensors) -> Tensors:
    """Return the tensors on the CPU. Only those on a GPU are copied."""
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a dense tensor's memory as a vector of bytes, on the CPU."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)


def sha256_of(tensors: Tensors, prefix: bytes = b"") -> bytes:
    """Return the SHA-256 of ``prefix`` and of each tensor's name, type, shape and values.

    Stored files hold such digests, so the way in which it is computed must not change.
    """
    digest = hashlib.sha256(prefix)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(bytes_of(tensor).numpy().data)
    return digest.digest()


def to_device_if_fits(rows: Rows, device: str) -> Rows:
    """Move rows to a GPU, unless that would leave less than half of its memory for training."""
    if device != "cuda" or not isinstance(rows, Tensor):
        return rows
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if free_bytes - rows.nbytes > total_bytes / 2:
        return rows.to(device)
    return rows
