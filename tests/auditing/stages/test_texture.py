"""The features of images, against a slow computation on each patch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from fedsift.auditing.stages.texture import texture_features


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 19), (3, 50, 24)])
def test_the_responses_are_those_of_each_standardised_patch(shape):
    images = torch.rand(20, *shape, generator=torch.Generator().manual_seed(0))
    images[0] = 1  # in which no patch varies
    filters = torch.tensor(np.random.default_rng(0).standard_normal((128, shape[0] * 25), "f"))
    filters = functional.normalize(filters - filters.mean(1, keepdim=True))

    size = [min(side, 32) for side in shape[1:]]
    small = functional.adaptive_avg_pool2d(images, size)
    patches = functional.unfold(small, 5)
    patches = patches - patches.mean(1, keepdim=True)
    patches /= (patches.square().mean(1, keepdim=True) + 0.002).sqrt()
    maps = (filters @ patches).unflatten(2, [n - 4 for n in size])
    parts = [functional.adaptive_avg_pool2d((m - 0.5).relu(), 2) for m in (maps, -maps)]
    parts.append(functional.adaptive_avg_pool2d(small, 8) / 4)

    expected = torch.cat([part.flatten(1) for part in parts], 1)
    np.testing.assert_allclose(
        texture_features(images, np.random.default_rng(0)), expected, atol=1e-5
    )
