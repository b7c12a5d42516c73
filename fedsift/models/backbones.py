"""The part of a network that turns a row into a flat vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

Shape = tuple[int, ...]


def _mlp(shape: Shape) -> tuple[nn.Module, int]:
    return nn.Flatten(), math.prod(shape)


def _cnn(shape: Shape) -> tuple[nn.Module, int]:
    layers: list[nn.Module] = []
    channels, height, width = shape
    for wider in (16, 32, 64):
        layers += [
            nn.Conv2d(channels, wider, 3, padding=1, bias=False),
            # Pooling first leaves a quarter of the work for the two layers after it.
            nn.MaxPool2d(2, ceil_mode=True),
            nn.BatchNorm2d(wider),
            nn.ReLU(inplace=True),
        ]
        channels, height, width = wider, math.ceil(height / 2), math.ceil(width / 2)
    # Whole steps of plain pooling bound the width; the adaptive kind does not repeat on CUDA.
    step = math.ceil(max(height, width) / 6)
    if step > 1:
        layers.append(nn.AvgPool2d(step, ceil_mode=True))
    cells = math.ceil(height / step) * math.ceil(width / step)
    return nn.Sequential(*layers, nn.Flatten()), channels * cells


def _resnet18(shape: Shape) -> tuple[nn.Module, int]:
    from torchvision.models import resnet18  # takes two seconds, so only when it is used

    network = resnet18()
    if max(shape[1:]) <= 64:  # the ImageNet stem would shrink small images to nothing
        network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.conv1 = nn.Conv2d(shape[0], 64, 7, stride=2, padding=3, bias=False)
    network.fc = nn.Identity()
    return network, 512


@dataclass(frozen=True)
class Backbone:
    build: Callable[[Shape], tuple[nn.Module, int]]  # a row's shape → the module and its width
    summary: str
    hidden: int = 256
    dim: int = 64
    needs_images: bool = True


BACKBONES = {
    "mlp": Backbone(_mlp, "One hidden layer, for tables and images.", needs_images=False),
    "cnn": Backbone(_cnn, "Three convolutions, sized for a CPU.", dim=16),
    "resnet18": Backbone(_resnet18, "ResNet-18, untrained.", hidden=512, dim=128),
}
