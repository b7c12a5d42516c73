"""Augmentation of n × channels × H × W images, all at once and with a draw for each.

The draws come from NumPy, so that they are the same on every device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad


def augmented(images: Tensor, names: str, rng: np.random.Generator, padding: int | None) -> Tensor:
    """Apply the steps of ``trainer.augment`` in turn."""
    steps: dict[str, Callable[[Tensor, np.random.Generator], Tensor]] = {
        "crop": partial(crop, margin=padding),
        "shift": partial(shift, margin=padding),
        "flip": flip,
        "erase": erase,
        "rand": rand,
    }
    for name in names.split("-") if names != "none" else ():
        images = steps[name](images, rng)
    return images


def crop(images: Tensor, rng: np.random.Generator, margin: int | None = None) -> Tensor:
    """Shift each image by up to ``margin``, or an eighth of its side, filling in with black."""
    margin = margin or max(1, min(images.shape[2:]) // 8)
    return _windows(pad(images, (margin,) * 4), margin, rng)


def shift(images: Tensor, rng: np.random.Generator, margin: int | None = None) -> Tensor:
    """Shift each image by up to ``margin``, or a tenth of its side, filling in its reflection.

    A black border is an edge that no test image has, which misleads a network that pools maxima.
    """
    side = min(images.shape[2:])
    margin = min(margin or max(1, side // 10), side - 1)
    return _windows(pad(images, (margin,) * 4, mode="reflect"), margin, rng)


def _windows(padded: Tensor, margin: int, rng: np.random.Generator) -> Tensor:
    """Cut an image of the original size out of each padded one, at a random place."""
    count = len(padded)
    height, width = (side - 2 * margin for side in padded.shape[2:])
    top, left = _beside(padded, rng.integers(2 * margin + 1, size=(2, count)))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=padded.device), :, top, left]


def flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Mirror each image, left to right, with probability one half."""
    mirrored = _beside(images, rng.random(len(images)) < 0.5)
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
    boxes = _beside(images, spans[0][:, None, :, None] & spans[1][:, None, None, :])
    return images.masked_fill(boxes, 0)


def rand(images: Tensor, rng: np.random.Generator) -> Tensor:
    """RandAugment (Cubuk et al., 2020). It draws from torch's generator, which training seeds."""
    from torchvision.transforms.v2 import RandAugment  # slow to import

    return torch.stack(list(map(RandAugment(), images)))


def _beside(images: Tensor, draws: NDArray[Any]) -> Tensor:
    """Put draws on the images' device, without waiting for the work that a GPU has yet to do."""
    return torch.from_numpy(draws).to(images.device, non_blocking=True)
