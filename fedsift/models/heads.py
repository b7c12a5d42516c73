"""The part of a network that turns a backbone's output into class scores or features."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, normalize

from fedsift.config.kinds import Scaling
from fedsift.models.sparse_matrix import SparseMatrix

_LENGTH = 6.0  # of a scaled row; under SGD, shorter rows let the biases do all the learning


class Dense(nn.Sequential):
    """One hidden layer with BatchNorm."""

    def __init__(self, width: int, hidden: int, outputs: int) -> None:
        super().__init__(
            nn.Linear(width, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, outputs),
        )

    def hidden(self, rows: Tensor, mixed: bool) -> Tensor:
        """Return what the last layer is given. If ``mixed``, the first multiplies in bfloat16."""
        first, norm, activation, _ = self
        kind = torch.bfloat16 if mixed else rows.dtype
        weight = first.get_parameter("weight").to(kind)
        hidden: Tensor = activation(norm(linear(rows.to(kind), weight).to(rows.dtype)))
        return hidden


class PooledHead(nn.Module):
    """A linear classifier on the mean of the feature maps, so each class has an activation map."""

    WIDTH = 128  # narrower maps get one more convolution

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.widen: nn.Module = nn.Identity()
        if channels < self.WIDTH:
            convolution = nn.Conv2d(channels, self.WIDTH, 3, padding=1, bias=False)
            self.widen = nn.Sequential(convolution, nn.BatchNorm2d(self.WIDTH), nn.ReLU(True))
        self.classifier = nn.Linear(max(channels, self.WIDTH), classes)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the maps that they were taken from."""
        maps = self.widen(maps)
        return self.classifier(maps.mean((2, 3))), maps


def scaled(rows: Tensor, scaling: Scaling) -> Tensor:
    if scaling == "none":
        return rows
    return normalize(rows, p=1) if scaling == "sum" else _LENGTH * normalize(rows, p=2)


class Shallow(nn.Module):
    """Linear layers with ReLU between them and no BatchNorm. The rows may be sparse."""

    def __init__(self, widths: list[int], rate: float, scaling: Scaling) -> None:
        super().__init__()
        self.rate, self.scaling = rate, scaling
        self.first = nn.Linear(widths[0], widths[1])
        self.second = nn.Linear(widths[1], widths[2]) if len(widths) > 2 else None

    def forward(self, rows: Tensor | SparseMatrix) -> Tensor:
        """A `SparseMatrix` is taken to be `scaled` already."""
        if isinstance(rows, SparseMatrix):
            rows = replace(rows, values=dropout(rows.values, self.rate, self.training))
        else:
            rows = dropout(scaled(rows, self.scaling), self.rate, self.training)
        outputs = rows @ self.first.weight.T + self.first.bias
        if self.second is not None:
            outputs = self.second(dropout(outputs.relu(), self.rate, self.training))
        return outputs


class Fourier(nn.Module):
    """Random Fourier features (Rahimi and Recht, 2007), then a linear layer.

    Their inner products approach the RBF kernel exp(−distance² / 2σ²). Orthogonal directions
    (Yu et al., 2016) need fewer of them for that. Each has its own phase: pairing sines with
    cosines would halve the directions, which a wide kernel's quadratic part is short of.
    """

    frequencies: Tensor
    phases: Tensor
    sigma: Tensor

    def __init__(self, width: int, count: int, outputs: int) -> None:
        super().__init__()
        block = min(width, count, 256)
        directions = torch.linalg.qr(torch.randn(math.ceil(count / block), width, block)).Q
        lengths = torch.randn(width, count).norm(dim=0)
        self.register_buffer("frequencies", torch.cat([*directions], 1)[:, :count] * lengths)
        self.register_buffer("phases", 2 * math.pi * torch.rand(count))
        self.register_buffer("sigma", torch.ones(()))
        self.first = nn.Linear(count, outputs)

    def features(self, rows: Tensor) -> Tensor:
        angles = rows @ self.frequencies / self.sigma + self.phases
        return angles.cos() * math.sqrt(2 / len(self.phases))

    def forward(self, rows: Tensor) -> Tensor:
        scores: Tensor = self.first(self.features(rows))
        return scores
