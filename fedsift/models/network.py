"""The network that sites train, and the whole model that predicts."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from fedsift.config.schema import Head
from fedsift.methods.covariance import CovarianceClassifier
from fedsift.models.backbones import BACKBONES
from fedsift.seeds import generator

State = dict[str, Tensor]
"""Named tensors, on the CPU."""

_VALUES_PER_PASS = 2**19  # bounds the memory of a forward pass over many rows


class Architecture(BaseModel):
    """All that is needed to build a model."""

    model_config = ConfigDict(frozen=True)

    name: str
    shape: tuple[int, ...]  # of one row: (features,) or (channels, height, width)
    hidden: int
    dim: int
    head: Head
    classes: int


class Network(nn.Module):
    """Backbone, Linear, BatchNorm, ReLU, Linear. Gives class scores, or unit-length features."""

    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        super().__init__()
        self.unit_length = architecture.head == "covariance"
        outputs = architecture.dim if self.unit_length else architecture.classes
        with torch.random.fork_rng(devices=[]):  # torch's layers draw from the global generator
            torch.default_generator.manual_seed(int(generator(seed, "weights").integers(2**63)))
            self.backbone, width = BACKBONES[architecture.name].build(architecture.shape)
            self.head = nn.Sequential(
                nn.Linear(width, architecture.hidden, bias=False),
                nn.BatchNorm1d(architecture.hidden),
                nn.ReLU(inplace=True),
                nn.Linear(architecture.hidden, outputs),
            )

    def forward(self, rows: Tensor) -> Tensor:
        """``rows`` holds scaled table rows, or images as bytes."""
        if rows.dtype == torch.uint8:
            rows = rows / 255
            if not isinstance(self.backbone, nn.Flatten):
                rows = rows.contiguous(memory_format=torch.channels_last)
        outputs: Tensor = self.head(self.backbone(rows))
        return nn.functional.normalize(outputs) if self.unit_length else outputs


class Model(nn.Module):
    """The network, then the covariance classifier if it has one. Gives class scores."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.network = Network(architecture)
        self.classifier: nn.Module = (
            CovarianceClassifier(architecture.classes, architecture.dim)
            if architecture.head == "covariance"
            else nn.Identity()
        )

    def forward(self, rows: Tensor) -> Tensor:
        scores: Tensor = self.classifier(self.network(rows))
        return scores


def state_of(module: nn.Module) -> State:
    """Return a copy of a module's parameters and buffers."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Return the tensors with their names moved under a prefix."""
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def part(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Return the tensors that lie under a prefix; the inverse of `under`."""
    start = f"{prefix}."
    return {name[len(start) :]: tensor for name, tensor in state.items() if name.startswith(start)}


@torch.no_grad()
def infer(module: nn.Module, rows: Tensor) -> Tensor:
    """Return a module's outputs for any number of rows, on the CPU."""
    module.eval()
    device = next(module.parameters()).device
    batches = rows.split(max(1, _VALUES_PER_PASS // rows[0].numel()))
    return torch.cat([module(batch.to(device)).cpu() for batch in batches])
