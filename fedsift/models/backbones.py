"""The models by name, and the part of each that turns an image into feature maps."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}  # of its colour channels
_LEAST_SIDE = 64  # ImageNet's stem shrinks a smaller image to almost nothing


def _none(shape: Shape, pretrained: bool) -> tuple[nn.Module, int, int]:
    return nn.Identity(), shape[0], math.prod(shape)


def _cnn(shape: Shape, pretrained: bool) -> tuple[nn.Module, int, int]:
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
    return nn.Sequential(*layers), channels, channels * cells


class _LikeImageNet(nn.Module):
    """Give images the channels, scale and least size that pretrained weights expect."""

    def forward(self, images: Tensor) -> Tensor:
        if (factor := _LEAST_SIDE / min(images.shape[2:])) > 1:
            images = nn.functional.interpolate(images, scale_factor=factor, mode="bilinear")
        mean, deviation = torch.tensor([*IMAGENET.values()]).to(images)[:, :, None, None]
        return images.sub(mean).div(deviation)


def _resnet18(shape: Shape, pretrained: bool) -> tuple[nn.Module, int, int]:
    """torchvision's, up to its last feature maps. Small images get a stem that keeps their size."""
    from torchvision.models import resnet18  # slow to import

    with torch.random.fork_rng(devices=[]):
        layers = dict(resnet18().named_children())
    del layers["avgpool"], layers["fc"]
    channels = 3 if pretrained else shape[0]
    if pretrained or max(shape[1:]) > _LEAST_SIDE:
        layers["conv1"] = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    else:
        layers["conv1"] = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        del layers["maxpool"]
    prepare = {"prepare": _LikeImageNet()} if pretrained else {}
    backbone = nn.Sequential(OrderedDict(prepare | layers))
    # Both draws, in this order, keep a seed's first weights the same from release to release.
    for name, layer in backbone.named_modules():
        if name.startswith("layer") and isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return backbone, 512, 512


@dataclass(frozen=True)
class Backbone:
    summary: str
    # A row's shape and whether it is pretrained → the module, its channels and its flat width.
    build: Callable[[Shape, bool], tuple[nn.Module, int, int]] = _none
    hidden: int = 256
    dim: int = 64
    cost: float = 1  # of training on one input value, beside the MLP's

    @property
    def needs_images(self) -> bool:
        return self.build is not _none


SHALLOW = ("shallow", "gated", "linear")

BACKBONES = {
    "mlp": Backbone("One hidden layer with BatchNorm, for tables and images."),
    "piecewise": Backbone("Three hidden layers on numbers cut into pieces.", hidden=128, cost=4),
    "cnn": Backbone("Three convolutions, sized for a CPU.", _cnn, dim=16, cost=10),
    "resnet18": Backbone("ResNet-18, pretrained or not.", _resnet18, 512, 128, cost=1000),
    "shallow": Backbone("One hidden layer without BatchNorm, for graphs.", hidden=64, cost=0.002),
    "gated": Backbone("The same, with the gate that dagnn needs.", hidden=64, cost=0.002),
    "linear": Backbone("No hidden layer.", cost=0.002),
    "fourier": Backbone("A linear layer on random Fourier features, for ridge.", hidden=2048),
}
