"""How well scores put the positive rows first. Rows with equal scores pass a threshold together.

These are scikit-learn's figures, whose import would take longer than scoring a million rows.
"""

import numpy as np
from numpy.typing import NDArray

from fedsift.methods.neighbours import Array


def ranking_metrics(positive: NDArray[np.bool_], scores: Array) -> dict[str, float]:
    """Return the AUROC and the average precision of n scores. Both kinds of row must occur."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    true = positive[order].cumsum()[ends]  # at each threshold, from the highest
    false = ends + 1 - true
    return {"auroc": _auroc(true, false), "average_precision": _average_precision(true, false)}


def _auroc(true: NDArray[np.int64], false: NDArray[np.int64]) -> float:
    # Points within a straight stretch add no area, but would change the sum's last bit.
    corners = np.ones(len(true), bool)
    corners[1:-1] = (np.diff(true, 2) != 0) | (np.diff(false, 2) != 0)
    rates = (np.append(0, counts[corners]) / counts[-1] for counts in (true, false))
    return float(np.trapezoid(*rates))


def _average_precision(true: NDArray[np.int64], false: NDArray[np.int64]) -> float:
    gained = np.diff(true / true[-1], prepend=0)
    return float((gained[::-1] * (true / (true + false))[::-1]).sum())
