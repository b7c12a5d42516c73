"""All that a node holds of a site. Tasks and trainers get only a `Site`, which has less."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError
from fedsift.core.evidence import Evidence, class_counts, is_ambiguous, is_informative
from fedsift.core.lazy_rows import MAX_FEATURE_BYTES
from fedsift.core.site import Groups, SiteGraph
from fedsift.core.stats import SiteStats
from fedsift.data.sheet import Sheet

Features = NDArray[Any]
"""n × features of scaled float32, or n × channels × height × width of bytes or floats.

Images may also be `LazyRows`, which stand in for such an array.
"""


@dataclass(frozen=True)
class SiteData:
    name: str
    features: Features
    evidence: Evidence
    rows: NDArray[np.int64]  # each row's number in its source file, from 0
    files: NDArray[np.object_] | None = None  # each row's source file, when there are several
    graph: SiteGraph | None = None  # the user's, whose nodes are the rows
    stopping: NDArray[np.bool_] | None = None  # rows whose labels only decide when to stop
    decisions: Decisions | None = None  # ``evidence`` has them already
    held: int = 0  # this many last rows are audited, but not trained on
    sheet: Sheet | None = None  # the user's own cells, which may include a column with the truth
    ids: NDArray[np.object_] | None = None  # with a sheet: see `data.identity`
    site_in_id: bool = False  # whether another site's row in the same file may have the same id
    groups: Groups | None = None

    def without_held(self) -> Evidence:
        return self.evidence[: len(self.evidence) - self.held]

    def training_evidence(self) -> Evidence:
        """Return a copy for the rows that train. Those that decide on stopping have no label."""
        return self.without_held() | (False if self.stopping is None else self.stopping[:, None])

    def stats(self, trainer: str) -> SiteStats:
        evidence = self.without_held()
        labelled = int(is_informative(self.training_evidence()).sum())
        table = self.features if self.features.ndim == 2 else np.zeros(1)
        return SiteStats(
            trainer=trainer,
            rows=len(evidence),
            held=self.held,
            labelled=labelled,
            stopping=int(is_informative(evidence).sum()) - labelled,
            counts=class_counts(evidence).tolist(),
            sets=int(self._has_set().sum()),
            boundary=self.graph.slots.shape[1] if self.graph else 0,
            nonzero=int(np.count_nonzero(table)),
            negative=bool(table.min() < 0),
            featureless=is_featureless(self.features),
        )

    def _has_set(self) -> NDArray[np.bool_]:
        """Only a table's cells tell a set of all classes from no label."""
        if self.sheet and self.sheet.several is not None:
            return np.asarray(self.sheet.several & (self.evidence.sum(1) > 1))
        return is_ambiguous(self.evidence)


def is_featureless(features: Features) -> bool:
    return features.shape[1:] == (1,) and bool((features == 1).all())


def allocate(rows: int, shape: tuple[int, ...], dtype: type) -> Features:
    """Return zeroed room for the rows, or refuse if they would not fit the limit."""
    size = rows * int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size > MAX_FEATURE_BYTES:
        raise InputError(
            f"{rows:,} rows of shape {shape} take {size / 2**30:.1f} GiB; the limit is "
            f"{MAX_FEATURE_BYTES // 2**30} GiB. Set data.limit or data.drop."
        )
    return np.zeros((rows, *shape), dtype)
