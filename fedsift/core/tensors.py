"""Named tensors: a network's weights, a site's state, a group of sums."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.core.lazy_rows import Rows

Array = NDArray[Any]
Tensors = dict[str, Tensor]
"""On the CPU, unless a function says otherwise."""


def add_prefix(prefix: str, state: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors, each named ``prefix.name``."""
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def strip_prefix(prefix: str, state: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors whose names start with ``prefix.``, without it."""
    start = f"{prefix}."
    return {name[len(start) :]: tensor for name, tensor in state.items() if name.startswith(start)}


def joined(tensors: Iterable[Tensor]) -> Tensor:
    """Return all values as one vector, on which a GPU needs one kernel in place of many."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def parted(vector: Tensor, shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Undo `joined`: return views of the vector, with these names and shapes."""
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
    """Hash ``prefix``, then each tensor's name, type, shape and values. Files store this."""
    digest = hashlib.sha256(prefix)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(bytes_of(tensor).numpy().data)
    return digest.digest()


def where_it_fits(rows: Rows, device: str) -> Rows:
    """Move rows to a GPU, unless that would leave less than half of its memory for training."""
    if device != "cuda" or not isinstance(rows, Tensor):
        return rows
    free, whole = torch.cuda.mem_get_info()
    return rows.to(device) if free - rows.nbytes > whole / 2 else rows
