"""resnet6: a residual network that learns small images in minutes on a CPU.

Its form follows Page's ResNet-9 and Jordan's airbench (arXiv 2404.00498), with far fewer
channels. For 32 × 32 pixels in colour:

    whitened patches     24 × 16 × 16
    convolution          32 × 16 × 16
    two stages           64 × 8 × 8, then 128 × 4 × 4

A stage is a convolution, max pooling, and a residual convolution. The head takes each channel's
maximum.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import override

_WIDTHS = 32, 64, 128
_MAX_SIDE = 32  # of the maps that the stages are given; larger ones are halved first
_MOMENTUM = 0.3  # of the running statistics, as a site takes few steps in a round
_FIRST_WEIGHT = 1e-6  # of the starting statistics, against those of the first batch
_PATCH_NOISE = 5e-4  # a variance; whitening does not amplify what varies less
_FEATURE_SCALE = 0.25  # keeps the first logits small


class PooledBatchNorm(nn.BatchNorm2d):
    """BatchNorm that keeps E[x²] in place of the variance.

    The mean of the sites' variances leaves out how their means differ, which is much where they
    hold different classes. The mean of their second moments is that of the pooled rows. So every
    strategy that averages gets the right statistics, with no further exchange.

    Both moving averages are divided by that of the constant 1, as in Adam. So their starting values
    are gone after one step, and not only after the many rounds in which a small site takes twenty.
    """

    running_mean: Tensor
    running_square: Tensor
    running_weight: Tensor

    def __init__(self, channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(channels, eps, affine=affine, track_running_stats=False)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_square", torch.full((channels,), _FIRST_WEIGHT))
        self.register_buffer("running_weight", torch.tensor(_FIRST_WEIGHT))

    @override
    def forward(self, maps: Tensor) -> Tensor:
        mean = self.running_mean / self.running_weight
        variance = (self.running_square / self.running_weight - mean.square()).clamp(min=0)
        # In training, a momentum of 1 overwrites ``mean`` and ``variance`` with the batch's.
        normalised = functional.batch_norm(
            maps, mean, variance, self.weight, self.bias, self.training, momentum=1.0, eps=self.eps
        )
        if self.training:
            self.running_mean.lerp_(mean, _MOMENTUM)
            self.running_square.lerp_(variance + mean.square(), _MOMENTUM)
            self.running_weight.mul_(1 - _MOMENTUM).add_(_MOMENTUM)
        return normalised


class WhitenedPatches(nn.Module):
    """Describe each 2 × 2 patch by its cosine transform, scaled to unit variance.

    In natural images, that transform nearly decorrelates a patch's pixels and colours. So no site
    need send their covariance. Each coefficient gives two maps: its positive and its negative part.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        spatial_basis = torch.kron(_cosine_basis(2), _cosine_basis(2))
        basis = torch.kron(_cosine_basis(channels), spatial_basis)
        filters = torch.cat([basis, -basis]).view(-1, channels, 2, 2)
        self.register_buffer("filters", filters, persistent=False)
        self.norm = PooledBatchNorm(len(filters), _PATCH_NOISE, affine=False)

    @override
    def forward(self, images: Tensor) -> Tensor:
        padding = images.shape[2] % 2, images.shape[3] % 2
        coefficients = functional.conv2d(images, self.filters, stride=2, padding=padding)
        return functional.relu(self.norm(coefficients), inplace=True)


def _cosine_basis(size: int) -> Tensor:
    """Return the size × size orthonormal matrix of the DCT-II, with a row for each frequency."""
    indices = torch.arange(size)
    return functional.normalize(torch.cos(math.pi * indices[:, None] * (indices + 0.5) / size))


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    @override
    def forward(self, maps: Tensor) -> Tensor:
        changed: Tensor = super().forward(maps)
        return maps + changed


def _convolution_block(
    channels: int, out_channels: int, stride: int = 1, pooled: bool = False
) -> list[nn.Module]:
    """Return a 3 × 3 convolution, max pooling if ``pooled``, BatchNorm and ReLU.

    Pooling comes before the last two, which leaves them a quarter of the work.
    """
    convolution = nn.Conv2d(channels, out_channels, 3, stride, padding=1, bias=False)
    pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pooled else []
    return [convolution, *pooling, PooledBatchNorm(out_channels), nn.ReLU(inplace=True)]


def small_resnet(shape: tuple[int, ...], *_: bool) -> tuple[nn.Module, int, int]:
    """Return the backbone for images of this shape, its channels, and the width of its features."""
    patches = WhitenedPatches(shape[0])
    layers: list[nn.Module] = [patches]
    channels = len(patches.filters)
    side = math.ceil(max(shape[1:]) / 2)
    while side > _MAX_SIDE:
        layers += _convolution_block(channels, _WIDTHS[0], stride=2)
        channels = _WIDTHS[0]
        side = math.ceil(side / 2)
    layers += _convolution_block(channels, _WIDTHS[0])
    for in_channels, out_channels in pairwise(_WIDTHS):
        layers += _convolution_block(in_channels, out_channels, pooled=True)
        layers.append(Residual(*_convolution_block(out_channels, out_channels)))
    return nn.Sequential(*layers), _WIDTHS[-1], _WIDTHS[-1]


def strongest_responses(maps: Tensor) -> Tensor:
    """Return the n × channels features of n × channels × height × width maps."""
    return _FEATURE_SCALE * maps.amax((2, 3))
