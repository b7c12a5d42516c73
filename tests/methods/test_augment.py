import numpy as np
import pytest
import torch

from fedsift.methods.augment import crop_and_flip


@pytest.mark.parametrize("flip", [False, True])
def test_each_image_is_its_own_shift_or_mirror(flip):
    image = torch.arange(1, 193, dtype=torch.uint8).view(2, 8, 12)
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    views = [padded[:, y : y + 8, x : x + 12] for y in range(3) for x in range(3)]
    views += [view.flip(2) for view in views if flip]

    batch = crop_and_flip(image.expand(300, 2, 8, 12), np.random.default_rng(0), flip)

    assert {tuple(out.flatten().tolist()) for out in batch} == {
        tuple(view.flatten().tolist()) for view in views
    }
