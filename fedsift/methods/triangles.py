"""Symmetric matrices as their lower triangles, the form in which they are sent."""

import math
from functools import lru_cache

import torch
from torch import Tensor


def packed(matrices: Tensor) -> Tensor:
    """Return symmetric d × d matrices as their lower triangles, which halves what is sent."""
    return matrices.flatten(-2).index_select(-1, _places(matrices.shape[-1])[0])


def unpacked(triangles: Tensor) -> Tensor:
    """Undo `packed`."""
    side = math.isqrt(2 * triangles.shape[-1])
    return triangles.index_select(-1, _places(side)[1]).view(*triangles.shape[:-1], side, side)


@lru_cache(maxsize=4)
def _places(side: int) -> tuple[Tensor, Tensor]:
    """Return where a triangle's values are in its flat matrix, and the matrix's in the triangle."""
    rows, columns = torch.tril_indices(side, side)
    inside = torch.empty(side, side, dtype=torch.int64)
    inside[rows, columns] = inside[columns, rows] = torch.arange(len(rows))
    return rows * side + columns, inside.flatten()
