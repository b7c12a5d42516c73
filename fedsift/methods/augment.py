"""Augmentation of n × channels × H × W images, all at once and with a draw for each.

The draws come from NumPy, so that they are the same on every device.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def augmented(images: Tensor, names: str, rng: np.random.Generator, padding: int | None) -> Tensor:
    """Apply the steps of ``trainer.augment`` in turn."""
    steps = {"crop": partial(crop, margin=padding), "flip": flip, "erase": erase, "rand": rand}
    for name in names.split("-") if names != "none" else ():
        images = steps[name](images, rng)  # type: ignore[operator]
    return images


def crop(images: Tensor, rng: np.random.Generator, margin: int | None = None) -> Tensor:
    """Shift each image by up to ``margin``, or an eighth of its side, filling in with black."""
    count, _, height, width = images.shape
    margin = margin or max(1, min(height, width) // 8)
    top, left = torch.from_numpy(rng.integers(2 * margin + 1, size=(2, count))).to(images.device)
    windows = pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, top, left]


def flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Mirror each image, left to right, with probability one half."""
    mirrored = torch.from_numpy(rng.random(len(images)) < 0.5).to(images.device)
    return images.flip(3).where(mirrored[:, None, None, None], images)


def erase(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Black out a box of 2% to 25% of the area, in half of the images (Zhong et al., 2020)."""
    count = len(images)
    area = rng.uniform(0.02, 0.25, count) * (rng.random(count) < 0.5)
    aspect = np.exp(rng.uniform(-1.2, 1.2, count))
    spans = []
    for side, share in zip(images.shape[2:], np.sqrt([area * aspect, area / aspect]), strict=True):
        offsets = (np.arange(side) + 0.5) / side - (rng.random(count) * (1 - share))[:, None]
        spans.append((offsets >= 0) & (offsets < share[:, None]))
    boxes = torch.from_numpy(spans[0][:, None, :, None] & spans[1][:, None, None, :])
    return images.masked_fill(boxes.to(images.device), 0)


def rand(images: Tensor, rng: np.random.Generator) -> Tensor:
    """RandAugment (Cubuk et al., 2020). It draws from torch's generator, which training seeds."""
    from torchvision.transforms.v2 import RandAugment  # slow to import

    return torch.stack(list(map(RandAugment(), images)))
