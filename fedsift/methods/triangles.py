"""Symmetric matrices as their lower triangles, which halves what is sent."""

import math
from functools import lru_cache

import torch
from torch import Tensor


def pack_triangles(matrices: Tensor) -> Tensor:
    """Return symmetric … × d × d matrices as … × d(d + 1)/2 lower triangles."""
    packing, _ = _indices(matrices.shape[-1])
    return matrices.flatten(-2).index_select(-1, packing)


def unpack_triangles(triangles: Tensor) -> Tensor:
    """Return the symmetric … × d × d matrices whose lower triangles these are."""
    side = math.isqrt(2 * triangles.shape[-1])
    _, unpacking = _indices(side)
    return triangles.index_select(-1, unpacking).view(*triangles.shape[:-1], side, side)


@lru_cache(maxsize=4)
def _indices(side: int) -> tuple[Tensor, Tensor]:
    """Return where a triangle's values are in its flat matrix, and the matrix's in the triangle."""
    rows, columns = torch.tril_indices(side, side)
    packing = rows * side + columns
    positions = torch.arange(len(rows))
    unpacking = torch.empty(side, side, dtype=torch.int64)
    unpacking[rows, columns] = positions
    unpacking[columns, rows] = positions
    return packing, unpacking.flatten()
