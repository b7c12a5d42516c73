"""How well scores put the positive rows first. Rows with equal scores pass a threshold together.

These are scikit-learn's figures, whose import would take longer than scoring a million rows.
"""

import numpy as np
from numpy.typing import NDArray

from fedsift.evaluation.metrics.curves import roc_auc
from fedsift.methods.neighbours import Array


def ranking_metrics(positive: NDArray[np.bool_], scores: Array) -> dict[str, float]:
    """Return the AUROC and the average precision of n scores. Both kinds of row must occur."""
    levels = np.unique(scores, return_inverse=True)[1]
    rows = np.bincount(levels)
    own = np.bincount(levels[positive], minlength=len(rows))
    auroc = roc_auc(rows - own, own)
    assert auroc is not None
    precisions = own[::-1].cumsum() / rows[::-1].cumsum()  # at each threshold, from the highest
    return {"auroc": auroc, "average_precision": float(own[::-1] @ precisions / own.sum())}
