"""Symmetric matrices as their lower triangles, row by row, which halves what is sent and summed."""

import math

import torch
from torch import Tensor


def packed(matrices: Tensor) -> Tensor:
    """C × d × d → C × d(d + 1)/2."""
    side = matrices.shape[-1]
    rows, columns = torch.tril_indices(side, side)
    return matrices.flatten(1).index_select(1, rows * side + columns)


def unpacked(triangles: Tensor) -> Tensor:
    side = math.isqrt(2 * triangles.shape[1])
    steps = torch.arange(side)
    rows, columns = steps.maximum(steps[:, None]), steps.minimum(steps[:, None])
    places = rows * (rows + 1) // 2 + columns
    return triangles.index_select(1, places.flatten()).view(-1, side, side)
