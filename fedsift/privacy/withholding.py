"""Which classes are too rare for their sums to leave a site. Methods ask through `limits.Limits`.

Σ zzᵀ over one row gives that row away, up to its sign. Over two rows of unit length, it gives
both. From three rows on, it does not determine them, though it still gives their span.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_ROUNDING = 1e-3  # in rows


def is_common(memberships: Tensor, min_rows: int) -> Tensor:
    """Mark the classes that have at least ``min_rows`` rows, given n × C class weights.

    A class's weight is counted in units of its heaviest row, because any number of rows with
    almost no weight cannot hide one that has a lot.
    """
    heaviest_row = memberships.amax(0)
    return memberships.sum(0) >= (min_rows - _ROUNDING) * heaviest_row


def exposed_classes(site_counts: NDArray[np.int64], min_rows: int) -> NDArray[np.bool_]:
    """Mark the classes of which a total would show someone a few rows, but under ``min_rows``.

    The server sees the sum over all sites. A site can subtract its own part, and so sees the sum
    over all others.

    Args:
        site_counts: Sites × C, the rows of each class at each site.
        min_rows: The number of rows that hide each other.
    """
    totals = site_counts.sum(0)
    rows_seen = np.vstack([totals, totals - site_counts])
    is_exposed = (rows_seen > 0) & (rows_seen < min_rows)
    return np.asarray(is_exposed.any(0))
