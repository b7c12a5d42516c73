"""Image augmentation on a whole batch at once, with its own draw for every image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def crop_and_flip(images: Tensor, rng: np.random.Generator, flip: bool) -> Tensor:
    """Shift n × channels × H × W images by up to an eighth of their side; mirror half of them.

    The draws come from NumPy, so that they are the same on every device.
    """
    count, _, height, width = images.shape
    margin = max(1, min(height, width) // 8)
    top, left = torch.from_numpy(rng.integers(2 * margin + 1, size=(2, count))).to(images.device)
    windows = pad(images, (margin,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    shifted = windows[torch.arange(count, device=images.device), :, top, left]
    if not flip:
        return shifted
    mirrored = torch.from_numpy(rng.random(count) < 0.5).to(images.device)
    return shifted.flip(3).where(mirrored[:, None, None, None], shifted)
