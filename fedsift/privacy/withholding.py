"""Which classes are too rare at a site for their sums to leave it.

Σ zzᵀ over one row gives that row away, up to its sign. Over two rows of unit length, it gives
both. From three rows on, it leaves them open, though it still gives their span.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


def is_common(memberships: Tensor, least: int) -> Tensor:
    """Mark the classes of n × C weights that have enough rows, counted in their heaviest row.

    So many rows of almost no weight cannot hide one that has a lot.
    """
    return memberships.sum(0) >= (least - 1e-3) * memberships.amax(0)


def exposed_classes(site_counts: NDArray[np.int64], least: int) -> NDArray[np.bool_]:
    """Mark the classes of which a total would show fewer than ``least`` rows, but some.

    The server sees all sites' rows, and each site all but its own. ``site_counts`` is sites × C.
    """
    totals = site_counts.sum(0)
    seen = np.vstack([totals, totals - site_counts])
    return np.asarray(((seen > 0) & (seen < least)).any(0))


def without_rare(memberships: Tensor, least: int) -> Tensor:
    return memberships * is_common(memberships, least)
