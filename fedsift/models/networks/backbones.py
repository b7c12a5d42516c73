"""The models that ``model.name`` can choose, and the backbone of each.

A backbone turns an image into feature maps, and a head (see `heads`) turns those into outputs. The
models for tables are only a head. The table `BACKBONES`, at the end, lists them all.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fedsift.config.user_code import is_reference
from fedsift.models.networks.small_resnet import small_resnet, strongest_responses

RowShape = tuple[int, ...]
BuiltBackbone = tuple[nn.Module, int, int]
"""The module, the channels of its feature maps, and the number of values that the head is given."""

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}  # of its colour channels
_MIN_RESNET_SIDE = 64  # ImageNet's stem shrinks a smaller image to almost nothing
_MAX_CNN_SIDE = 6  # of the CNN's last maps, which bounds the width of its head


def _identity(shape: RowShape, *_: bool) -> BuiltBackbone:
    """Build no backbone, so that the head is given the whole row."""
    return nn.Identity(), shape[0], math.prod(shape)


def _cnn(shape: RowShape, *_: bool) -> BuiltBackbone:
    """Build three convolutions, each of which halves the image."""
    layers: list[nn.Module] = []
    channels, height, width = shape
    for out_channels in (16, 32, 64):
        layers += [
            nn.Conv2d(channels, out_channels, 3, padding=1, bias=False),
            # Pooling first leaves a quarter of the work for the two layers after it.
            nn.MaxPool2d(2, ceil_mode=True),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        ]
        channels = out_channels
        height = math.ceil(height / 2)
        width = math.ceil(width / 2)
    # Plain pooling with a whole stride, because adaptive pooling does not repeat on CUDA.
    stride = math.ceil(max(height, width) / _MAX_CNN_SIDE)
    if stride > 1:
        layers.append(nn.AvgPool2d(stride, ceil_mode=True))
    cells = math.ceil(height / stride) * math.ceil(width / stride)
    return nn.Sequential(*layers), channels, channels * cells


def _resnet(name: str, shape: RowShape, pretrained: bool, normalise: bool) -> BuiltBackbone:
    """Build torchvision's ResNet up to its last feature maps.

    Unless it is pretrained, small images get a stem that keeps their size.
    """
    from torchvision.models import get_model  # slow to import

    with torch.random.fork_rng(devices=[]):
        layers = dict(get_model(name).named_children())
    width = layers.pop("fc").in_features
    del layers["avgpool"]

    channels = 3 if pretrained else shape[0]
    if pretrained or max(shape[1:]) > _MIN_RESNET_SIDE:
        layers["conv1"] = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    else:
        layers["conv1"] = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        del layers["maxpool"]
    if pretrained:
        statistics = (IMAGENET["mean"], IMAGENET["std"]) if normalise else None
        layers = {"prepare": LikeImageNet(statistics)} | layers
    backbone = nn.Sequential(OrderedDict(layers))

    # PyTorch's default weights, as FedCova's authors have them. torchvision's are 2.4 times as
    # large, which under BatchNorm makes the first steps six times smaller.
    for path, layer in backbone.named_modules():
        if path.startswith("layer") and isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    return backbone, width, width


class LikeImageNet(nn.Module):
    """Resize and normalise images for a network that was made for ImageNet.

    A grey image comes out with three channels.

    Args:
        statistics: The three channels' means and standard deviations, or None not to normalise.
        min_side: A smaller image is enlarged until its shorter side has this length.
        side: The side of the square that every image becomes, for a network that takes only one.
    """

    def __init__(
        self,
        statistics: tuple[Sequence[float], Sequence[float]] | None,
        min_side: int = _MIN_RESNET_SIDE,
        side: int | None = None,
    ) -> None:
        super().__init__()
        self.statistics = statistics or ([0.0] * 3, [1.0] * 3)
        self.min_side = min_side
        self.side = side

    @override
    def forward(self, images: Tensor) -> Tensor:
        if self.side and images.shape[2:] != (self.side, self.side):
            images = nn.functional.interpolate(images, self.side, mode="bilinear")
        else:
            factor = self.min_side / min(images.shape[2:])
            if factor > 1:
                images = nn.functional.interpolate(images, scale_factor=factor, mode="bilinear")
        mean, deviation = torch.tensor(self.statistics).to(images)[:, :, None, None]
        return images.sub(mean).div(deviation)


def _mean_responses(maps: Tensor) -> Tensor:
    return maps.mean((2, 3))


@dataclass(frozen=True)
class Backbone:
    """One choice of ``model.name``: how to build it, and its defaults.

    Attributes:
        summary: Its line in the list of models.
        build: Takes a row's shape, whether it is pretrained, and whether to normalise images. It is
            None for a network that brings its own last layer, which `external` builds.
        hidden: The default of ``model.hidden``.
        dim: The default of ``model.dim``.
        cost: The time to train on one input value, relative to the MLP's.
        needs_images: Whether it takes only images.
        like: The model whose defaults a strategy gives it.
        pool: Turns feature maps into one value for each channel, for a head that takes only those.
        defaults: Settings that it brings under every strategy.
    """

    summary: str
    build: Callable[[RowShape, bool, bool], BuiltBackbone] | None = _identity
    hidden: int = 256
    dim: int = 64
    cost: float = 1
    needs_images: bool = False
    like: str = ""
    pool: Callable[[Tensor], Tensor] = _mean_responses
    defaults: dict[str, Any] = field(default_factory=dict)


def _resnet_entry(layers: int, cost: float) -> Backbone:
    return Backbone(
        f"ResNet-{layers}, pretrained or not.",
        partial(_resnet, f"resnet{layers}"),
        hidden=512,
        dim=128,
        cost=cost,
        needs_images=True,
        like="resnet18",
    )


RESNETS = ("resnet18", "resnet34", "resnet50")
SHALLOW = ("shallow", "gated", "linear")  # the models whose head is a `heads.Shallow`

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
    "cnn": Backbone(
        "Three convolutions; quicker, less accurate.", _cnn, dim=16, cost=10, needs_images=True
    ),
    "resnet18": _resnet_entry(18, cost=1000),
    "resnet34": _resnet_entry(34, cost=2000),
    "resnet50": _resnet_entry(50, cost=2500),
    "shallow": Backbone("One hidden layer without BatchNorm, for graphs.", hidden=64, cost=0.002),
    "gated": Backbone("The same, with the gate that dagnn needs.", hidden=64, cost=0.002),
    "linear": Backbone("No hidden layer.", cost=0.002),
    "fourier": Backbone("A linear layer on random Fourier features, for ridge.", hidden=2048),
}
USER_DEFINED = Backbone("Yours, called as function(input_shape, outputs).", build=None, cost=10)
LIBRARY = Backbone(
    "Any other of torchvision's, or of timm's.",
    build=None,
    hidden=512,
    dim=128,
    cost=1000,
    needs_images=True,
)


def backbone_of(name: str) -> Backbone:
    """Return the entry for a ``model.name``: a built-in one, `USER_DEFINED` or `LIBRARY`."""
    if name in BACKBONES:
        return BACKBONES[name]
    return USER_DEFINED if is_reference(name) else LIBRARY
