"""A strong augmentation, for methods that ask a network to agree on two views of a row.

Images get FixMatch's recipe (Sohn et al., 2020): two operations of random strength, as in
RandAugment, and then Cutout. Other rows have some of their values swapped for another row's, as in
SCARF (Bahri et al., 2022).

A whole batch is changed at once, with a draw for each row. The draws come from NumPy, so they are
the same on every device, and nothing waits for a GPU.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedsift.models.training.augment import random_boxes, to_device_of

_OPERATIONS_PER_IMAGE = 2
_MAX_ROTATION = np.radians(30)
_MAX_SHEAR = 0.3
_MAX_TRANSLATION = 0.3  # of the image's side
_MAX_ENHANCEMENT = 0.9  # brightness, contrast, colour and sharpness are scaled by 1 ± this
_MAX_CUTOUT = 0.5  # of the image's side
_GREY = 0.5  # fills the cut-out box
_SWAPPED_SHARE = 0.3  # of a row's values
_MAX_CHANNELS = 4  # four-dimensional rows with more are not taken for images
_WARP_PARTS = 5  # a rotation, two shears and two translations; each counts as an operation


def distort(rows: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a strongly augmented copy of a batch of rows, of the same shape and type."""
    are_pixels = rows.dtype == torch.uint8 or rows.is_floating_point()
    if rows.ndim == 4 and rows.shape[1] <= _MAX_CHANNELS and are_pixels:
        return distort_images(rows, rng)
    return swap_values(rows, rng)


def swap_values(rows: Tensor, rng: np.random.Generator) -> Tensor:
    """Replace some of each row's values, each by that of another row in the same place.

    Every value then remains one that its column can take, whatever its scale or type.
    """
    count = len(rows)
    if count < 2:
        return rows.clone()
    offsets = rng.integers(1, count, rows.shape) * (rng.random(rows.shape) < _SWAPPED_SHARE)
    row_numbers = np.arange(count).reshape(-1, *[1] * (rows.ndim - 1))
    return rows.gather(0, to_device_of(rows, (row_numbers + offsets) % count))


def distort_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply two random operations to each of n × channels × H × W images, and cut out a box.

    Bytes range from 0 to 255. Floats may have any scale, so each image keeps its own range.
    """
    if images.dtype == torch.uint8:
        return _distort_unit_images(images / 255, rng).mul_(255).round_().to(torch.uint8)
    low, span = _range_of(images.float())
    distorted = _distort_unit_images((images - low) / span.clamp(min=1e-12), rng)
    return (low + span * distorted).to(images.dtype)


def _distort_unit_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Distort images whose values range from 0 to 1. They are overwritten."""
    count = len(images)
    operation_count = len(_RECOLOURINGS) + _WARP_PARTS

    # Draw operations × n strengths, which are 0 for the operations that an image does not get.
    ranks = rng.random((operation_count, count)).argsort(0).argsort(0)
    is_chosen = ranks < _OPERATIONS_PER_IMAGE
    all_strengths = (rng.uniform(-1, 1, ranks.shape) * is_chosen).astype(np.float32)
    recolour_strengths, warp_strengths = np.split(all_strengths, [len(_RECOLOURINGS)])

    for recolour, strengths in zip(_RECOLOURINGS, recolour_strengths, strict=True):
        chosen = np.flatnonzero(strengths)
        if len(chosen):
            strength = to_device_of(images, strengths[chosen]).view(-1, 1, 1, 1)
            indices = to_device_of(images, chosen)
            images[indices] = recolour(images[indices], strength).clamp_(0, 1)

    images = _warp(images, *warp_strengths)
    sides = rng.uniform(0, _MAX_CUTOUT, count)
    return images.masked_fill_(random_boxes(images, sides, sides, rng), _GREY)


def _warp(
    images: Tensor,
    rotation: NDArray[np.float32],
    shear_x: NDArray[np.float32],
    shear_y: NDArray[np.float32],
    translation_x: NDArray[np.float32],
    translation_y: NDArray[np.float32],
) -> Tensor:
    """Move each image's pixels by one affine map, given n strengths from −1 to 1 of each part."""
    cos = np.cos(_MAX_ROTATION * rotation)
    sin = np.sin(_MAX_ROTATION * rotation)
    aspect = images.shape[2] / images.shape[3]
    reach = 2 * _MAX_TRANSLATION  # the grid spans −1 to 1 in both directions
    to_x = [cos, (_MAX_SHEAR * shear_x - sin) * aspect, reach * translation_x]
    to_y = [(_MAX_SHEAR * shear_y + sin) / aspect, cos, reach * translation_y]
    matrices = np.array([to_x, to_y], np.float32).transpose(2, 0, 1).copy()
    grid = functional.affine_grid(
        to_device_of(images, matrices), list(images.shape), align_corners=False
    )
    return functional.grid_sample(images, grid, "nearest", "border", align_corners=False)


# Each of these takes images from 0 to 1, and n × 1 × 1 × 1 strengths from −1 to 1.


def _brightness(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(images, torch.zeros_like(strength), strength)


def _contrast(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(images, images.mean((1, 2, 3), keepdim=True), strength)


def _colour(images: Tensor, strength: Tensor) -> Tensor:
    return _enhance(images, images.mean(1, keepdim=True), strength)


def _sharpness(images: Tensor, strength: Tensor) -> Tensor:
    blurred = functional.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    return _enhance(images, blurred, strength)


def _solarise(images: Tensor, strength: Tensor) -> Tensor:
    return images.where(images <= 1 - strength.abs(), 1 - images)


def _posterise(images: Tensor, strength: Tensor) -> Tensor:
    steps = 2 ** (8 - 4 * strength.abs()).floor() - 1  # 4 to 8 bits remain
    return (images * steps).round() / steps


def _autocontrast(images: Tensor, strength: Tensor) -> Tensor:
    low, span = _range_of(images)
    return ((images - low) / span).where(span > 0, images)


_RECOLOURINGS = (_brightness, _contrast, _colour, _sharpness, _solarise, _posterise, _autocontrast)


def _enhance(images: Tensor, base: Tensor, strength: Tensor) -> Tensor:
    """Scale the images' difference from a base, such as their grey or their blurred form."""
    return base + (1 + _MAX_ENHANCEMENT * strength) * (images - base)


def _range_of(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's lowest value, and how far its highest lies above that."""
    low = images.amin((1, 2, 3), keepdim=True)
    return low, images.amax((1, 2, 3), keepdim=True) - low
