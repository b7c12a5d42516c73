"""What a site holds. True labels are not part of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.data.evidence import Evidence
from fedsift.data.graph import SiteGraph
from fedsift.data.sheet import Sheet
from fedsift.errors import InputError

Features = NDArray[Any]
"""n × features of scaled float32, or n × channels × height × width of bytes."""

MAX_FEATURE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class SiteData:
    name: str
    features: Features
    evidence: Evidence
    rows: NDArray[np.int64]  # each row's number in its source file, from 0
    files: NDArray[np.object_] | None = None  # each row's source file, when there are several
    graph: SiteGraph | None = None  # the user's, whose nodes are the rows
    stopping: NDArray[np.bool_] | None = None  # rows whose labels only decide when to stop
    fixed: NDArray[np.bool_] | None = None  # rows whose labels a person has decided
    held: int = 0  # this many last rows are audited, but not trained on
    sheet: Sheet | None = None  # the user's own cells

    def training(self) -> SiteData:
        """Return the site without the rows that are only audited."""
        if not self.held:
            return self
        by_row = ("features", "evidence", "rows", "files", "fixed")
        cut = {n: array[: -self.held] for n in by_row if (array := getattr(self, n)) is not None}
        return replace(self, held=0, sheet=None, **cut)

    def training_evidence(self) -> Evidence:
        return self.evidence if self.stopping is None else self.evidence | self.stopping[:, None]


def allocate(rows: int, shape: tuple[int, ...], dtype: type) -> Features:
    """Return zeroed room for the rows, or refuse if they would not fit the limit."""
    size = rows * int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size > MAX_FEATURE_BYTES:
        raise InputError(
            f"{rows:,} rows of shape {shape} take {size / 2**30:.1f} GiB; the limit is "
            f"{MAX_FEATURE_BYTES // 2**30} GiB. Set data.limit or data.drop."
        )
    return np.zeros((rows, *shape), dtype)
