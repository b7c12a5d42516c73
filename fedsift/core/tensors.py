"""Named tensors: a network's weights, a site's state, a group of sums."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedsift.core.lazy_rows import Rows

Tensors = dict[str, Tensor]
"""On the CPU."""


def add_prefix(prefix: str, state: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors, each named ``prefix.name``."""
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def strip_prefix(prefix: str, state: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors whose names start with ``prefix.``, without it."""
    start = f"{prefix}."
    return {name[len(start) :]: tensor for name, tensor in state.items() if name.startswith(start)}


def where_it_fits(rows: Rows, device: str) -> Rows:
    """Move rows to a GPU, unless that would leave less than half of its memory for training."""
    if device != "cuda" or not isinstance(rows, Tensor):
        return rows
    free, whole = torch.cuda.mem_get_info()
    return rows.to(device) if free - rows.nbytes > whole / 2 else rows
