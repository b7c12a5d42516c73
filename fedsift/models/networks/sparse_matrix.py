"""A fixed sparse matrix that multiplies dense ones, on any device and with a gradient."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True)
class SparseMatrix:
    """Its transpose is indexed once; torch's sparse tensors sort anew in each backward pass."""

    values: Tensor  # row by row
    columns: Tensor
    row_starts: Tensor
    order: Tensor  # of the values, column by column
    rows: Tensor
    column_starts: Tensor

    @classmethod
    def of(cls, matrix: Any, device: str) -> Self:
        from scipy import sparse  # the networks import this module, and need only PyTorch

        by_row = sparse.csr_array(matrix, dtype=np.float32)
        places = (np.arange(by_row.nnz), by_row.indices, by_row.indptr)
        by_column = sparse.csr_array(places, by_row.shape).tocsc()
        indices = by_row.indices, by_row.indptr, by_column.data, by_column.indices, by_column.indptr
        return cls(
            torch.tensor(by_row.data, device=device),
            *(torch.tensor(index, dtype=torch.int64, device=device) for index in indices),
        )

    def __matmul__(self, dense: Tensor) -> Tensor:
        product: Tensor = _Product.apply(self, dense)
        return product


def _times(values: Tensor, indices: Tensor, starts: Tensor, dense: Tensor) -> Tensor:
    table = dense.detach().contiguous()
    return embedding_bag(indices, table, starts[:-1], mode="sum", per_sample_weights=values)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: SparseMatrix, dense: Tensor) -> Tensor:
        ctx.matrix = matrix
        return _times(matrix.values, matrix.columns, matrix.row_starts, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        matrix = ctx.matrix
        return None, _times(matrix.values[matrix.order], matrix.rows, matrix.column_starts, grad)
