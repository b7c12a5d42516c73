"""The network that sites train, and the whole model that predicts."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fedsift.config import own_code
from fedsift.core.errors import Refusal, some
from fedsift.core.lazy_rows import LazyRows, Rows
from fedsift.core.seeds import generator
from fedsift.core.tensors import Tensors
from fedsift.methods.fedcova.covariance import CovarianceClassifier
from fedsift.models.device import exact_on, one_thread, repeatable, seeded
from fedsift.models.networks import heads, whole
from fedsift.models.networks.architecture import Architecture as Architecture
from fedsift.models.networks.backbones import SHALLOW, backbone_of
from fedsift.models.networks.roles import Layout, complete_state, same_bits, unsaved_buffers
from fedsift.models.networks.sparse_matrix import SparseMatrix

# These bound the memory of a forward pass over many rows.
_VALUES_PER_PASS = 2**19
_VALUES_PER_PASS_ON_GPU = 2**23  # where small passes would leave it waiting for Python
_ROWS_PER_PASS = 2**11


class Network(nn.Module):
    """A backbone and a head. Gives class scores, or unit-length features."""

    def __init__(
        self, architecture: Architecture, seed: int | None = None, draw: str = "weights"
    ) -> None:
        super().__init__()
        seed = architecture.seed if seed is None else seed
        self.architecture = a = architecture
        self._kind, normalise = backbone_of(a.name), a.pretrained and not a.normalised
        if own_code.is_reference(a.name):  # importing it may draw or seed, so that comes first
            own_code.resolve("model.name", a.name)
        with seeded(generator(seed, draw)), one_thread():
            if self._kind.build:
                built = self._kind.build(a.shape, a.pretrained, normalise)
            else:
                built = whole.build(a, normalise), 0, a.outputs
            self.backbone, channels, self._width = built
            # Beside features for a covariance classifier, the pooled head is a second output.
            self.head = None if a.pooled and a.head == "linear" else _head(a, self._width)
            self.pooled = heads.PooledHead(channels, a.classes) if a.pooled else None
            self.gate = nn.Linear(a.classes, 1) if a.name == "gated" else None
        self.twin = Network(replace(a, twin=False), seed, "twin") if a.twin else None
        self.mixed = False
        self.layout = Layout(self, a.fixed)
        self._loaded_fixed: Tensors = {}
        self._kept_in_eval: list[nn.Module] = []
        self._unsaved: Tensors = {}
        if not self._kind.build:
            self._kept_in_eval = whole.kept_in_eval(self.backbone)
            self._unsaved = {name: t.clone() for name, t in unsaved_buffers(self).items()}
            self.register_load_state_dict_pre_hook(complete_state)
            self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the mode, except of the layers that the factory has put in eval mode to stay."""
        super().train(mode)
        for layer in self._kept_in_eval:
            layer.eval()
        return self

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield only those that train. So a method finds each among the weights that it is sent."""
        for name, parameter in super().named_parameters(*args, **kwargs):
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                yield name, parameter

    def load(self, weights: Tensors) -> Self:
        """Take weights, with the fixed ones, and forget what the last rows have left behind."""
        self.load_state_dict(self.layout.to_state(weights))
        self._loaded_fixed = {name: weights[name] for name in self.layout.fixed}
        for name, start in self._unsaved.items():
            layer, _, buffer = name.rpartition(".")
            device = next(self.parameters()).device
            setattr(self.get_submodule(layer), buffer, start.to(device, copy=True))
        return self

    def check_fixed(self) -> None:
        """Refuse to go on if training has written to a tensor that the sites do not share."""
        if not self._loaded_fixed:
            return
        now = self.layout.to_weights(self.state_dict(), self._loaded_fixed)
        if changed := [n for n, t in self._loaded_fixed.items() if not same_bits(t, now[n])]:
            raise Refusal(
                f"the network has changed {some(changed, 3)}, which its trial took for constant. "
                "Have it write to them in every training step, if only with .add_(0)."
            )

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
        if rows.dtype == torch.uint8 and not self.architecture.as_given:
            rows = rows.float().div_(255)
        if not self._kind.build:
            return whole.outputs_of(self.backbone, self.architecture, rows, self.mixed)
        low, high = self.architecture.value_range or (0, 0)
        if min(abs(low), abs(high)) > high - low > 0:  # an offset would swamp what varies
            rows = (rows - (low + high) / 2) * (2 / (high - low))
        if not (self.mixed and self._kind.needs_images):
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
        if self.architecture.head == "linear" and isinstance(self.head, nn.Linear):
            return self._flat(maps)
        if self.architecture.head == "linear" and self.pooled:
            return cast(Tensor, self.pooled(maps)[1].mean((2, 3)))
        return self.from_maps(maps)

    @property
    def last_layer(self) -> nn.Module:
        """The linear classifier that turns `features` into the outputs."""
        if self.architecture.head == "linear" and isinstance(self.head, heads.Dense):
            return self.head[-1]
        if self.architecture.head == "linear" and isinstance(self.head, nn.Linear):
            return self.head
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
        """Pool the maps, unless the head takes every cell of them."""
        is_pooled = maps.ndim == 4 and self._kind.needs_images and maps.shape[1] == self._width
        return self._kind.pool(maps) if is_pooled else maps.flatten(1)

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
        pieces = a.pieces or heads.Pieces()
        return heads.Piecewise(width, a.hidden, outputs, pieces, a.dropout, a.skip)
    if a.name in SHALLOW:
        widths = [width, outputs] if a.name == "linear" else [width, a.hidden, outputs]
        return heads.Shallow(widths, a.dropout, a.scaling)
    if not a.hidden:
        return nn.Linear(width, outputs)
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


def state_of(network: Network, names: Iterable[str] | None = None) -> Tensors:
    """Return a copy of the weights that travel in each round, or of those with these names."""
    layout = network.layout
    weights = layout.to_weights(network.state_dict(), layout.shared if names is None else names)
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}


def infer(
    module: nn.Module,
    rows: Rows,
    method: str = "forward",
    threads: int = 1,
    transform: Callable[[Tensor], Tensor] = lambda batch: batch,
) -> Tensor:
    """Return a module's outputs for any number of rows, on the CPU.

    Args:
        module: It is left in eval mode.
        rows: On any device.
        method: The module's method that takes a batch.
        threads: They take whole batches, so their number changes no bit.
        transform: Is applied to each batch first. One that draws needs a single thread.
    """
    module.eval()
    device = next(module.parameters()).device
    values = _VALUES_PER_PASS_ON_GPU if device.type == "cuda" else _VALUES_PER_PASS
    size = max(1, min(values // math.prod(rows.shape[1:]), _ROWS_PER_PASS))
    batches = rows.split(size)

    def outputs(batch: Tensor) -> Tensor:
        with torch.no_grad():
            return cast(Tensor, getattr(module, method)(transform(batch.to(device))).cpu())

    with exact_on(device.type), ExitStack() as stack:
        if own_code.is_loaded():  # a user's network may draw random numbers even in eval mode
            stack.enter_context(seeded(generator(0, "inference"), device.type))
        if threads > 1 and len(rows) > size and not isinstance(rows, LazyRows):
            with one_thread(), ThreadPoolExecutor(threads, "infer") as pool:
                return torch.cat(list(pool.map(repeatable(device.type)(outputs), batches)))
        # Small outputs that stayed in a list would keep the freed batches between them in memory.
        found = map(outputs, batches)
        first = next(found)
        joined = first.new_empty(len(rows), *first.shape[1:])
        for place, block in zip(joined.split(size), chain([first], found), strict=True):
            place.copy_(block)
        return joined
