"""The parts of CLEX (complementary label exchange, CVPR 2026).

An image and its mirror image give logits z and z′, m × C each. ``allowed`` (m × C) marks each
row's label, or its candidates. Whatever the label's faults, most other classes are surely wrong,
so CLEX learns mainly by pushing those down.
"""

import numpy as np
import torch
from torch import Tensor


def draw_others(allowed: Tensor, counts: Tensor | int, rng: np.random.Generator) -> Tensor:
    """Mark this many random classes in each row, among those that are not allowed."""
    keys = torch.from_numpy(rng.random(allowed.shape)).to(allowed.device) + allowed
    return (keys.argsort(1).argsort(1) < counts) & ~allowed


def exchange(logits: Tensor, mirrored: Tensor, swapped: Tensor) -> tuple[Tensor, Tensor]:
    """Swap the marked logits between the two views."""
    return mirrored.where(swapped, logits), logits.where(swapped, mirrored)


def suppression(logits: Tensor, suppressed: Tensor, p: float | None = 3) -> Tensor:
    """Return the mean over rows of Σ log p̂_j on the marked classes, p̂ = softmax(z / ‖z‖_p).

    The norm bounds this loss, which without ``p`` can fall for ever by scaling z.
    """
    if p:
        logits = torch.nn.functional.normalize(logits, p=p)
    return (logits.log_softmax(1) * suppressed).sum(1).mean()


def inconsistency(maps: Tensor, weights: Tensor) -> Tensor:
    """Return the mean squared difference of the two views' class activation maps.

    ``maps`` is 2m × channels × H × W: those of the images, then those of their mirror images.
    The classifier's ``weights`` (C × channels) get no gradient, or they would simply shrink.
    """
    plain, mirrored = torch.einsum("mkhw,ck->mchw", maps, weights.detach()).chunk(2)
    return (plain - mirrored.flip(3)).square().mean()
