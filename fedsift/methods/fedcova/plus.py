"""The two safeguards with which fedcova-plus trains: fixed class targets, and probe rows.

**Class targets.** FedCova's loss is the same under any rotation of the features, so sites with
different classes pull them different ways. A classifier that each site trains drifts to that site's
classes and mistakes. One that is drawn once and never trained does neither (Oh, Kim and Yun, ICLR
2022).

**Probe rows.** The external classifier leaves a site's sums out, but the network behind the
features has trained on that site's labels. With few rows it soon memorises the wrong ones, which
then seem right. A few probe rows never train, and reveal that: the scores dispute more of their
labels than of the rest. So a row is judged by a weighted mean of its scores at all corrections, in
which those of a memorising network count for little.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_TARGET_LENGTH = 2.0
_MAX_PROBE_SHARE = 0.05
_MAX_PROBE_ROWS = 500  # over all sites
_PRIOR_PROBE_ROWS = 5  # imaginary ones, which are disputed at the training rows' rate
_POWER = 8  # halves the weight if the training rows' dispute rate is 11/12 of the probe rows'


def class_targets(classes: int, dim: int, rng: np.random.Generator) -> Tensor:
    """Draw the C × d weights of the fixed linear classifier. With C < d, they are orthogonal.

    Features that follow a ReLU share a large positive part. Each target's entries add up to 0, so
    that this part favours no class.
    """
    directions = rng.standard_normal((classes, dim))
    directions -= directions.mean(1, keepdims=True)
    if classes < dim:
        directions = np.linalg.qr(directions.T)[0].T
    lengths = np.linalg.norm(directions, axis=1, keepdims=True)
    targets = _TARGET_LENGTH * directions / lengths.clip(min=1e-12)
    return torch.from_numpy(targets).float().contiguous()


def probe_share(labelled_rows: int) -> float:
    """Return the share of the federation's labelled rows to set aside as probe rows."""
    return min(_MAX_PROBE_SHARE, _MAX_PROBE_ROWS / max(labelled_rows, 1))


def score_weight(number: int, disputes: NDArray[Any], rows: NDArray[Any]) -> float:
    """Return the weight of one correction's scores in a row's mean score.

        weight = number² · min(training rows' dispute rate / probe rows' dispute rate, 1)⁸

    Args:
        number: Which correction it is, from 1. A later network knows more.
        disputes: Two counts of labels that the scores dispute: in training rows, and in probe rows.
        rows: The numbers of labelled rows in those two groups.
    """
    training_disputes, probe_disputes = disputes
    training_rows, probe_rows = rows
    training_rate = (training_disputes + 1) / (training_rows + 1)
    prior_disputes = _PRIOR_PROBE_ROWS * training_rate
    probe_rate = (probe_disputes + prior_disputes) / (probe_rows + _PRIOR_PROBE_ROWS)
    return float(number**2 * min(training_rate / probe_rate, 1) ** _POWER)
