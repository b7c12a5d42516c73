"""Shifting, mirroring and erasing a batch of images."""

import numpy as np
import torch

from fedsift.models.training.augment import crop, erase, flip, shift

IMAGE = torch.arange(1, 193, dtype=torch.uint8).view(2, 8, 12)


def distinct(images):
    return {tuple(image.flatten().tolist()) for image in images}


def test_each_image_gets_its_own_shift():
    padded = torch.nn.functional.pad(IMAGE, (1, 1, 1, 1))
    shifts = [padded[:, y : y + 8, x : x + 12] for y in range(3) for x in range(3)]
    assert distinct(crop(IMAGE.expand(200, -1, -1, -1), np.random.default_rng(0))) == distinct(
        shifts
    )


def test_a_shift_fills_in_the_reflection():
    padded = np.pad(IMAGE.numpy(), ((0, 0), (2, 2), (2, 2)), "reflect")
    shifts = [padded[:, y : y + 8, x : x + 12] for y in range(5) for x in range(5)]
    shifted = shift(IMAGE.expand(400, -1, -1, -1), np.random.default_rng(0), margin=2)
    assert distinct(shifted) == distinct(shifts)


def test_a_shift_past_the_side_is_shortened():
    column = IMAGE[None, :, :, :1]
    assert shift(column, np.random.default_rng(0), margin=5).equal(column)


def test_some_images_are_mirrored():
    batch = flip(IMAGE.expand(20, -1, -1, -1), np.random.default_rng(0))
    assert distinct(batch) == distinct([IMAGE, IMAGE.flip(2)])


def test_erasing_blacks_out_one_box_in_half_of_the_images():
    erased = erase(torch.ones(400, 2, 20, 30, dtype=torch.uint8), np.random.default_rng(0)) == 0
    boxes = erased.any(3, keepdim=True) & erased.any(2, keepdim=True)
    areas = erased.float().mean((1, 2, 3))
    assert torch.equal(erased, boxes)
    assert 0.4 < (areas > 0).float().mean() < 0.6
    assert areas.max() < 0.3
