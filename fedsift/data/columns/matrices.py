"""Whether the columns of a matrix or a vector share a scale, as pixels and embeddings do."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.core.task import Shape
from fedsift.data.cells import Values
from fedsift.data.columns.summaries import COMMON_ROWS
from fedsift.data.site_data import Features

_FACTOR = 20  # from the usual column's size
_FEW = 0.05  # a share of the rows, or of the columns


@dataclass(frozen=True)
class ColumnSizes:
    """Its rows; for each column, its values other than 0 and, coarsely, their logarithms."""

    sums: Annotated[Tensor, Shape(3, "width")]

    @classmethod
    def of(cls, features: Features) -> "ColumnSizes":
        counts, logs = np.count_nonzero(features, 0), np.zeros(features.shape[1])
        for block in np.array_split(features, 1 + features.size // 2**22):
            logs += np.log(np.abs(block) + (block == 0)).sum(0, dtype=np.float64)
        means, counts = (logs / counts.clip(min=1)).round(1), counts * (counts >= COMMON_ROWS)
        return cls(torch.from_numpy(np.stack([0 * counts + len(features), counts, counts * means])))


def sizes_differ(rows: Values, counts: Values, logs: Values) -> bool:
    """Take the totals of `ColumnSizes`. A few columns of an embedding may be nearly dead."""
    if not (used := counts > _FEW * rows).any():
        return False
    sizes = logs[used] / counts[used]
    gaps = (sizes - np.median(sizes)) / np.log(_FACTOR)
    return bool(gaps.max() > 1 or (gaps < -1).mean() > _FEW)
