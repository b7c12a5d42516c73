"""The models by name, and the part of each that turns an image into feature maps."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsift.config.own_code import is_reference
from fedsift.models.networks.small_resnet import small_resnet, strongest_responses

Shape = tuple[int, ...]

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}  # of its colour channels
_LEAST_SIDE = 64  # ImageNet's stem shrinks a smaller image to almost nothing


def _none(shape: Shape, *_: bool) -> tuple[nn.Module, int, int]:
    return nn.Identity(), shape[0], math.prod(shape)


def _cnn(shape: Shape, *_: bool) -> tuple[nn.Module, int, int]:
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


class LikeImageNet(nn.Module):
    """Give images three channels, the ``least`` or a fixed ``side``, and a ``scale``."""

    def __init__(self, scale: Any, least: int = _LEAST_SIDE, side: int | None = None) -> None:
        super().__init__()
        self.scale, self.least, self.side = scale or ([0.0] * 3, [1.0] * 3), least, side

    def forward(self, images: Tensor) -> Tensor:
        if self.side and images.shape[2:] != (self.side, self.side):
            images = nn.functional.interpolate(images, self.side, mode="bilinear")
        elif (factor := self.least / min(images.shape[2:])) > 1:
            images = nn.functional.interpolate(images, scale_factor=factor, mode="bilinear")
        mean, deviation = torch.tensor(self.scale).to(images)[:, :, None, None]
        return images.sub(mean).div(deviation)


def _resnet(
    name: str, shape: Shape, pretrained: bool, normalise: bool
) -> tuple[nn.Module, int, int]:
    """torchvision's, up to its last feature maps. Small images get a stem that keeps their size."""
    from torchvision.models import get_model  # slow to import

    with torch.random.fork_rng(devices=[]):
        layers = dict(get_model(name).named_children())
    width = layers.pop("fc").in_features
    del layers["avgpool"]
    channels = 3 if pretrained else shape[0]
    if pretrained or max(shape[1:]) > _LEAST_SIDE:
        layers["conv1"] = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    else:
        layers["conv1"] = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        del layers["maxpool"]
    scale = [*IMAGENET.values()] if normalise else None
    prepare = {"prepare": LikeImageNet(scale)} if pretrained else {}
    backbone = nn.Sequential(OrderedDict(prepare | layers))
    # PyTorch's default weights, as FedCova's authors have them. torchvision's are 2.4 times as
    # large, which under BatchNorm makes the first steps six times smaller.
    for path, layer in backbone.named_modules():
        if path.startswith("layer") and isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    return backbone, width, width


def _mean_responses(maps: Tensor) -> Tensor:
    return maps.mean((2, 3))


@dataclass(frozen=True)
class Backbone:
    summary: str
    # A row's shape, whether it is pretrained, and whether it is to normalise images → the module,
    # its channels and its flat width. None for a network that comes whole: see `models.networks.whole`.
    build: Callable[[Shape, bool, bool], tuple[nn.Module, int, int]] | None = _none
    hidden: int = 256
    dim: int = 64
    cost: float = 1  # of training on one input value, beside the MLP's
    needs_images: bool = False
    like: str = ""  # the model whose defaults it takes
    pool: Callable[[Tensor], Tensor] = _mean_responses  # for a head that takes no whole maps
    defaults: dict[str, Any] = field(default_factory=dict)  # under every strategy


def _deep(layers: int, cost: float) -> Backbone:
    build = partial(_resnet, f"resnet{layers}")
    return Backbone(f"ResNet-{layers}, pretrained or not.", build, 512, 128, cost, True, "resnet18")


RESNETS = ("resnet18", "resnet34", "resnet50")
SHALLOW = ("shallow", "gated", "linear")

BACKBONES = {
    "mlp": Backbone("One hidden layer with BatchNorm, for tables and images."),
    "piecewise": Backbone("Three hidden layers on numbers cut into pieces.", hidden=128, cost=4),
    "resnet6": Backbone(
        "A small residual network, for images on a CPU.",
        small_resnet,
        hidden=0,
        dim=32,
        cost=30,
        needs_images=True,
        pool=strongest_responses,
        defaults={
            "trainer.optimizer": "muon",
            "trainer.learning-rate": 0.08,
            "trainer.momentum": 0.6,
            "trainer.weight-decay": 0.02,
            "trainer.batch-size": 128,
            "trainer.augment": "shift-flip",
        },
    ),
    "cnn": Backbone("Three convolutions; quicker, less accurate.", _cnn, 256, 16, 10, True),
    "resnet18": _deep(18, cost=1000),
    "resnet34": _deep(34, cost=2000),
    "resnet50": _deep(50, cost=2500),
    "shallow": Backbone("One hidden layer without BatchNorm, for graphs.", hidden=64, cost=0.002),
    "gated": Backbone("The same, with the gate that dagnn needs.", hidden=64, cost=0.002),
    "linear": Backbone("No hidden layer.", cost=0.002),
    "fourier": Backbone("A linear layer on random Fourier features, for ridge.", hidden=2048),
}
OWN = Backbone("Yours, called as function(input_shape, outputs).", None, cost=10)
LIBRARY = Backbone("Any other of torchvision's, or of timm's.", None, 512, 128, 1000, True)


def backbone_of(name: str) -> Backbone:
    return BACKBONES.get(name) or (OWN if is_reference(name) else LIBRARY)
