"""The small ResNet, and its normalisation across sites."""

import copy

import numpy as np
import pytest
import torch
from scipy.fft import dctn
from torch import nn

from fedsift.config.parse import parse
from fedsift.models.networks.small_resnet import PooledBatchNorm, WhitenedPatches, small_resnet
from fedsift.sim.simulation import simulate


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_mean_of_the_sites_statistics_normalises_the_pooled_rows():
    sites = [normal(300, 2, 4, 4) - 3, 2 * normal(100, 2, 4, 4, seed=1) + 5]
    shared = PooledBatchNorm(2)
    states = []
    for rows in sites:
        local = copy.deepcopy(shared)
        for _ in range(40):
            local(rows)
        states.append(local.state_dict())
    shared.load_state_dict(
        {name: states[0][name].lerp(states[1][name], 0.25) for name in states[0]}
    )

    pooled = torch.cat(sites)
    expected = nn.BatchNorm2d(2)(pooled)
    torch.testing.assert_close(shared.eval()(pooled), expected, atol=2e-3, rtol=0)


def test_in_training_it_has_batchnorms_outputs_and_gradients():
    rows = normal(5, 3, 4, 4).requires_grad_()
    outputs = [layer(rows) for layer in (PooledBatchNorm(3), nn.BatchNorm2d(3))]
    gradients = [torch.autograd.grad(each.pow(3).sum(), rows)[0] for each in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_patch_is_described_by_both_signs_of_its_cosine_transform(channels):
    patch = normal(1, channels, 2, 2)
    coefficients = torch.tensor(dctn(patch[0].numpy(), norm="ortho")).flatten()
    expected = torch.cat([coefficients, -coefficients]).relu()
    described = WhitenedPatches(channels).eval()(patch).flatten()
    torch.testing.assert_close(described, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("side", "cells"), [(32, 4), (64, 8), (224, 7)])
def test_large_images_are_halved_before_the_stages(side, cells):
    backbone, channels, _ = small_resnet((3, side, side))
    assert backbone(normal(2, 3, side, side)).shape == (2, channels, cells, cells)


@pytest.mark.parametrize("strategy", ["fedavg", "fedcova", "fedcova-plus", "sift", "fedcorr"])
@pytest.mark.parametrize(("side", "model"), [(8, "mlp"), (28, "resnet6")])
def test_it_is_the_default_for_images_unless_they_are_tiny(tmp_path, strategy, side, model):
    images = np.random.default_rng(0).integers(256, size=(40, side, side), dtype=np.uint8)
    np.savez(tmp_path / "rows.npz", image=images, label=np.arange(40) % 2)
    settings = {"data.path": str(tmp_path / "rows.npz"), "data.label": "label"}
    config = simulate(parse(settings | {"strategy.name": strategy})).config
    assert config.model.name == model
    assert (config.trainer.optimizer == "muon") == (model == "resnet6")
