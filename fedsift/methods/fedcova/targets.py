"""The common target of fedcova-plus: a fixed direction in feature space for each class.

FedCova's loss is the same under any rotation of the features, so sites with different classes pull
them different ways. A classifier that each site trains drifts to that site's classes and mistakes.
One that is drawn once and never trained does neither (Oh, Kim and Yun, ICLR 2022).
"""

import numpy as np
import torch
from torch import Tensor

_LENGTH = 2.0


def class_targets(classes: int, dim: int, rng: np.random.Generator) -> Tensor:
    """Return the C × d weights of a linear classifier. With C < d, they are orthogonal.

    Features that follow a ReLU share a large positive part. So each target's entries add up to 0,
    and that part favours no class.
    """
    drawn = rng.standard_normal((classes, dim))
    drawn -= drawn.mean(1, keepdims=True)
    if classes < dim:
        drawn = np.linalg.qr(drawn.T)[0].T
    lengths = np.linalg.norm(drawn, axis=1, keepdims=True)
    return torch.from_numpy(_LENGTH * drawn / lengths.clip(min=1e-12)).float().contiguous()
