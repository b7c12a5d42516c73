"""Whether the columns of a matrix or a vector share a scale, as pixels and embeddings do."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.core.result_fields import Shape
from fedsift.data.array_types import Features, Values
from fedsift.data.columns.summaries import COMMON_ROWS

_MAX_FACTOR = 20  # between a column's size and the median column's, on one scale
_SMALL_SHARE = 0.05  # of the rows, or of the columns
_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class ColumnSizes:
    """For each column: the rows, the nonzero values, and the rough sum of their logarithms."""

    sums: Annotated[Tensor, Shape(3, "width")]

    @classmethod
    def of(cls, features: Features) -> "ColumnSizes":
        """Measure an n × width matrix. A column with very few nonzero values reports none."""
        width = features.shape[1]
        nonzero = np.count_nonzero(features, 0)
        logs = np.zeros(width)
        for block in np.array_split(features, 1 + features.size // _BLOCK_CELLS):
            logs += np.log(np.abs(block) + (block == 0)).sum(0, dtype=np.float64)  # 0 adds log 1
        mean_logs = (logs / nonzero.clip(min=1)).round(1)

        reported = np.where(nonzero >= COMMON_ROWS, nonzero, 0)
        rows = np.full(width, len(features))
        return cls(torch.from_numpy(np.stack([rows, reported, reported * mean_logs])))


def sizes_differ(rows: Values, counts: Values, logs: Values) -> bool:
    """Say whether columns differ too much in size to share one scale.

    The arguments are the three rows of `ColumnSizes.sums`, summed over the sites. A few columns may
    be far smaller than the rest, as some of an embedding's are nearly dead.
    """
    is_used = counts > _SMALL_SHARE * rows
    if not is_used.any():
        return False
    mean_logs = logs[is_used] / counts[is_used]
    gaps = (mean_logs - np.median(mean_logs)) / np.log(_MAX_FACTOR)
    return bool(gaps.max() > 1 or (gaps < -1).mean() > _SMALL_SHARE)
