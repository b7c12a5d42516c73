"""The network that sites train, and the whole model that predicts."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self, cast

import torch
from torch import Tensor, nn

from fedsift.config.kinds import Head, Scaling
from fedsift.core.lazy_rows import LazyRows, Rows
from fedsift.core.seeds import generator
from fedsift.core.tensors import Tensors
from fedsift.methods.covariance import CovarianceClassifier
from fedsift.models import heads, whole
from fedsift.models.backbones import SHALLOW, backbone_of
from fedsift.models.device import exact_on, one_thread, seeded
from fedsift.models.sparse_matrix import SparseMatrix

# These bound the memory of a forward pass over many rows.
_VALUES_PER_PASS = 2**19
_ROWS_PER_PASS = 2**11


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a model."""

    name: str
    shape: tuple[int, ...]  # of one row: (features,) or (channels, height, width)
    hidden: int
    dim: int
    head: Head
    classes: int
    pooled: bool = False
    twin: bool = False
    pretrained: bool = False
    dropout: float = 0.0
    scaling: Scaling = "none"
    sparsity: float | None = None
    pieces: heads.Pieces | None = None
    normalised: bool = False  # whether images come normalised

    @property
    def outputs(self) -> int:
        return self.dim if self.head == "covariance" else self.classes


class Network(nn.Module):
    """A backbone and a head. Gives class scores, or unit-length features."""

    def __init__(self, architecture: Architecture, seed: int = 0, draw: str = "weights") -> None:
        super().__init__()
        self.architecture = a = architecture
        self._kind, normalise = backbone_of(a.name), a.pretrained and not a.normalised
        with seeded(generator(seed, draw)), one_thread():
            if self._kind.build:
                built = self._kind.build(a.shape, a.pretrained, normalise)
            else:
                built = whole.build(a.name, a.shape, a.outputs, normalise), 0, a.outputs
            self.backbone, channels, self._width = built
            # Beside features for a covariance classifier, the pooled head is a second output.
            self.head = None if a.pooled and a.head == "linear" else _head(a, self._width)
            self.pooled = heads.PooledHead(channels, a.classes) if a.pooled else None
            self.gate = nn.Linear(a.classes, 1) if a.name == "gated" else None
        self.twin = Network(replace(a, twin=False), seed, "twin") if a.twin else None
        self.mixed = False

    def placed(self, device: str, precision: str) -> Self:
        """Under ``mixed``, the backbone and a wide first layer multiply in bfloat16.

        The weights stay in float32, and so do the last layer and all that follows it.
        """
        self.mixed = precision == "mixed"
        if self.twin:
            self.twin.mixed = self.mixed
        return self.to(device)

    def forward(self, rows: Tensor | SparseMatrix) -> Tensor:
        """``rows`` holds scaled table rows, or images as bytes or from 0 to 1."""
        if isinstance(rows, SparseMatrix):
            assert self.head
            return self.finished(self.head(rows))
        return self.from_maps(self.maps(rows))

    def maps(self, rows: Tensor) -> Tensor:
        """Return the backbone's output."""
        if self._kind.needs_images and self._kind.build:
            # Pooling is far faster so. `contiguous` would leave grey images as they are.
            rows = rows.clone(memory_format=torch.channels_last)
        if rows.dtype == torch.uint8:
            rows = rows.float().div_(255)
        if not (self.mixed and (self._kind.needs_images or not self._kind.build)):
            return cast(Tensor, self.backbone(rows))
        with torch.autocast(rows.device.type, torch.bfloat16):
            return cast(Tensor, self.backbone(rows)).float()

    def from_maps(self, maps: Tensor) -> Tensor:
        if self.head is None:
            assert self.pooled
            return self.finished(self.pooled(maps)[0])
        if isinstance(self.head, heads.Dense):
            return self.finished(self.head[-1](self.head.hidden(self._flat(maps), self.mixed)))
        return self.finished(self.head(self._flat(maps)))

    def features(self, rows: Tensor) -> Tensor:
        """Return what `last_layer` is given, or the outputs if there is no such layer."""
        maps = self.maps(rows)
        if self.architecture.head == "linear" and isinstance(self.head, heads.Dense):
            return self.head.hidden(self._flat(maps), self.mixed)
        if self.architecture.head == "linear" and self.pooled:
            return cast(Tensor, self.pooled(maps)[1].mean((2, 3)))
        return self.from_maps(maps)

    @property
    def last_layer(self) -> nn.Module:
        """The linear classifier that turns `features` into the outputs."""
        if self.architecture.head == "linear" and isinstance(self.head, heads.Dense):
            return self.head[-1]
        return self.pooled.classifier if self.pooled and self.head is None else nn.Identity()

    def penalised(self, loss: Tensor) -> Tensor:
        """Add ``model.sparsity`` to a mean loss."""
        if not (isinstance(self.head, heads.Piecewise) and self.architecture.sparsity):
            return loss
        return loss + self.architecture.sparsity * self.head.size()

    def embedding(self, rows: Tensor) -> Tensor:
        """Return the features at unit length."""
        return nn.functional.normalize(self.features(rows))

    def _flat(self, maps: Tensor) -> Tensor:
        return maps.flatten(1) if maps[0].numel() == self._width else maps.mean((2, 3))

    def finished(self, outputs: Tensor) -> Tensor:
        unit_length = self.architecture.head == "covariance"
        return nn.functional.normalize(outputs, dim=-1) if unit_length else outputs


def _head(a: Architecture, width: int) -> nn.Module:
    if not backbone_of(a.name).build:
        return nn.Identity()
    outputs = a.outputs
    if a.name == "fourier":
        return heads.Fourier(width, a.hidden, outputs)
    if a.name == "piecewise":
        return heads.Piecewise(width, a.hidden, outputs, a.pieces or heads.Pieces(), a.dropout)
    if a.name in SHALLOW:
        widths = [width, outputs] if a.name == "linear" else [width, a.hidden, outputs]
        return heads.Shallow(widths, a.dropout, a.scaling)
    return heads.Dense(width, a.hidden, outputs)


class Model(nn.Module):
    """The network, then the covariance classifier if it has one. Gives class scores."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.network = Network(architecture)
        self.classifier: nn.Module = nn.Identity()
        if architecture.head == "covariance":
            self.classifier = CovarianceClassifier(architecture.classes, architecture.dim)

    def forward(self, rows: Tensor) -> Tensor:
        return cast(Tensor, self.classifier(self.network(rows)))


def state_of(module: nn.Module) -> Tensors:
    """Return a copy of a module's parameters and buffers."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}


def without_statistics(state: Tensors) -> Tensors:
    """Leave out BatchNorm's statistics, which would swamp a distance between networks."""
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    return {name: tensor for name, tensor in state.items() if not name.endswith(statistics)}


def infer(module: nn.Module, rows: Rows, method: str = "forward", threads: int = 1) -> Tensor:
    """Return a module's outputs for any number of rows, on the CPU.

    Threads take whole batches, so their number changes no bit.
    """
    module.eval()
    device = next(module.parameters()).device
    size = max(1, min(_VALUES_PER_PASS // math.prod(rows.shape[1:]), _ROWS_PER_PASS))
    batches = rows.split(size)

    @torch.no_grad()
    def outputs(batch: Tensor) -> Tensor:
        with exact_on(device.type):
            return cast(Tensor, getattr(module, method)(batch.to(device)).cpu())

    if threads == 1 or len(rows) <= size or isinstance(rows, LazyRows):
        # Small outputs that stayed in a list would keep the freed batches between them in memory.
        found = map(outputs, batches)
        joined = (first := next(found)).new_empty(len(rows), *first.shape[1:])
        for place, block in zip(joined.split(size), chain([first], found), strict=True):
            place.copy_(block)
        return joined
    with ThreadPoolExecutor(threads, "infer", torch.set_num_threads, (1,)) as pool, one_thread():
        return torch.cat(list(pool.map(outputs, batches)))
