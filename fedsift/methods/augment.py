"""Augmentation of n × channels × H × W images, all at once and with a draw for each.

The draws come from NumPy, so that they are the same on every device.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def crop(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Shift each image by up to an eighth of its side, filling in with black."""
    count, _, height, width = images.shape
    margin = max(1, min(height, width) // 8)
    top, left = torch.from_numpy(rng.integers(2 * margin + 1, size=(2, count))).to(images.device)
    windows = pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, top, left]


def flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Mirror each image, left to right, with probability one half."""
    mirrored = torch.from_numpy(rng.random(len(images)) < 0.5).to(images.device)
    return images.flip(3).where(mirrored[:, None, None, None], images)
