"""The part of a network that turns a backbone's output into class scores or features."""

import math
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear, normalize

from fedsift.config.kinds import Scaling
from fedsift.models.networks.sparse_matrix import SparseMatrix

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
        weight = cast(Tensor, first.weight).to(kind)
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


@dataclass(frozen=True)
class Pieces:
    """How some features are cut. Each has k + 1 knots, and the mean of each of its k ramps."""

    places: list[int] = field(default_factory=list)
    knots: list[list[float]] = field(default_factory=list)
    means: list[list[float]] = field(default_factory=list)


class FixedLinear(nn.Module):
    """A linear layer that starts at zero, and that is set from outside and never trained."""

    weight: Tensor
    bias: Tensor

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(outputs, width))
        self.register_buffer("bias", torch.zeros(outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


class Piecewise(nn.Module):
    """Three hidden layers, on the row and on a ramp for each piece of each of its numbers.

    The ramps are the piecewise linear encoding of Gorishniy, Rubachev and Babenko (NeurIPS 2022).
    They let the first layer put a step anywhere in a column, as a tree does. With ``skip``, a
    `FixedLinear` of the row is added to the output.
    """

    # As a `Network` names them:
    LAST_LAYER = "head.layers.3"
    SKIP_LAYER = "head.skip"

    places: Tensor
    starts: Tensor
    lengths: Tensor
    means: Tensor

    def __init__(
        self, width: int, hidden: int, outputs: int, pieces: Pieces, rate: float, skip: bool = False
    ) -> None:
        super().__init__()
        knots, means = torch.tensor(pieces.knots or [[0.0]]), torch.tensor(pieces.means)
        fixed = {"places": torch.tensor(pieces.places, dtype=torch.int64), "means": means}
        fixed |= {"starts": knots[:, :-1], "lengths": knots.diff().clamp(min=1e-4)}
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)
        widths = [width + means.numel(), hidden, hidden, hidden, outputs]
        self.rate, self.layers = rate, nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        self.skip = FixedLinear(width, outputs) if skip else None

    def forward(self, rows: Tensor) -> Tensor:
        scores = self._through_layers(rows)
        return scores if self.skip is None else scores + self.skip(rows)

    def _through_layers(self, rows: Tensor) -> Tensor:
        if self.means.numel():
            ramps = ((rows[:, self.places, None] - self.starts) / self.lengths).clamp(0, 1)
            height = 2 / math.sqrt(self.means.shape[1])  # a number's ramps weigh as it does
            rows = torch.cat([rows, (ramps - self.means).flatten(1) * height], 1)
        *hidden, last = self.layers
        for layer in hidden:
            rows = layer(rows).relu_()
            if self.training and self.rate:  # faster on a CPU than `dropout`
                rows = rows * torch.rand_like(rows).sub_(self.rate).ceil_().div_(1 - self.rate)
        scores: Tensor = last(rows)
        return scores

    def size(self) -> Tensor:
        """Return the L1 norm of the first layer. A penalty on it ignores useless columns."""
        return cast(Tensor, self.layers[0].weight).abs().sum()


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
