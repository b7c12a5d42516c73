"""ResNet-18 up to its last feature maps (He et al., CVPR 2016).

Its tensors have the names that published weights use. It stands here so that training needs
PyTorch alone.
"""

from torch import Tensor, nn


def _convolution(before: int, after: int, side: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(before, after, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return layer


class _Block(nn.Module):
    """Two convolutions and a shortcut. One that widens the maps also halves their sides."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = _convolution(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _convolution(after, after, 3), nn.BatchNorm2d(after)
        shortcut = [_convolution(before, after, 1, 2), nn.BatchNorm2d(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, maps: Tensor) -> Tensor:
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        return residual.add_(self.downsample(maps)).relu_()


def resnet18(channels: int, shrink: bool) -> dict[str, nn.Module]:
    """Return the layers by name. To ``shrink`` is to start as for ImageNet, at a quarter's size."""
    side, stride = (7, 2) if shrink else (3, 1)
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(channels, 64, side, stride, side // 2, bias=False),
        "bn1": nn.BatchNorm2d(64),
        "relu": nn.ReLU(inplace=True),
    }
    if shrink:
        layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        blocks = _Block(max(64, width // 2), width), _Block(width, width)
        layers[f"layer{stage}"] = nn.Sequential(*blocks)
    return layers
