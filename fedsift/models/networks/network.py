"""The `Network` that sites train, the `Model` that predicts, and running either on many rows.

    rows ──backbone──▶ maps ──head──▶ outputs ──classifier──▶ class scores
    └──────────────── Network ──────────────┘
    └───────────────────────────── Model ────────────────────────────────┘

Usually the outputs are the class scores already. Under FedCova they are features of unit length,
and the classifier is made from their covariances.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from typing_extensions import override

from fedsift.config import user_code
from fedsift.core.errors import Refusal, some
from fedsift.core.lazy_rows import LazyRows, Rows
from fedsift.core.seeds import generator
from fedsift.core.tensors import Tensors
from fedsift.methods.fedcova.covariance import CovarianceClassifier
from fedsift.models.device import exact_on, one_thread, repeatable, seeded
from fedsift.models.networks import external, heads
from fedsift.models.networks.activations import Activations, trace
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.backbones import SHALLOW, BuiltBackbone, backbone_of
from fedsift.models.networks.roles import Layout, complete_state, same_bits, unsaved_buffers
from fedsift.models.networks.sparse_matrix import SparseMatrix

# These bound the memory of a forward pass over many rows.
_VALUES_PER_PASS = 2**19
_VALUES_PER_PASS_ON_GPU = 2**23  # where small passes would leave it waiting for Python
_ROWS_PER_PASS = 2**11


class Network(nn.Module):
    """A backbone and a head, which give class scores or unit-length features.

    Args:
        architecture: What to build.
        seed: The seed of the initial weights, by default the architecture's.
        draw: The purpose that keys their generator, so that a twin gets other weights.

    Attributes:
        backbone: Turns rows into feature maps. An external network is all backbone.
        head: Turns those into the outputs. It is None where ``pooled`` does so.
        pooled: A classifier with class activation maps, if the architecture asks for one. Beside
            features for a covariance classifier, it is a second output.
        gate: The layer with which DAGNN weighs its steps of propagation, in the ``gated`` model.
        twin: A second network, for a trainer that trains two side by side.
        mixed: Whether to multiply in bfloat16. See `placed`.
        layout: The names and roles of all tensors.
    """

    def __init__(
        self, architecture: Architecture, seed: int | None = None, draw: str = "weights"
    ) -> None:
        super().__init__()
        if seed is None:
            seed = architecture.seed
        self.architecture = architecture
        self._kind = backbone_of(architecture.name)
        self._is_external = self._kind.build is None
        if user_code.is_reference(architecture.name):
            # Importing the user's code may draw or seed, so that comes before our seeding.
            user_code.resolve("model.name", architecture.name)

        with seeded(generator(seed, draw)), one_thread():
            self.backbone, channels, self._head_width = _build_backbone(architecture)
            self.head = _build_head(architecture, self._head_width)
            classes = architecture.classes
            self.pooled = heads.PooledHead(channels, classes) if architecture.pooled else None
            self.gate = nn.Linear(classes, 1) if architecture.name == "gated" else None
        self.twin: Network | None = None
        if architecture.twin:
            self.twin = Network(replace(architecture, twin=False), seed, "twin")

        self.mixed = False
        self.layout = Layout(self, architecture.fixed)
        self._loaded_fixed: Tensors = {}
        self._layers_in_eval: list[nn.Module] = []
        self._initial_unsaved: Tensors = {}
        if self._is_external:
            self._layers_in_eval = external.layers_kept_in_eval(self.backbone)
            for name, buffer in unsaved_buffers(self).items():
                self._initial_unsaved[name] = buffer.clone()
            self.register_load_state_dict_pre_hook(complete_state)
            self.train()

    @override
    def forward(self, rows: Tensor | SparseMatrix) -> Tensor:
        """Return the outputs for a batch of scaled table rows, or of images (bytes, or 0 to 1)."""
        if isinstance(rows, SparseMatrix):
            assert self.head
            return self.finish(self.head(rows))
        return self.from_maps(self.maps(rows))

    def maps(self, rows: Tensor) -> Tensor:
        """Return the backbone's output, which is the first half of `forward`."""
        if self._kind.needs_images and not self._is_external:
            # Pooling is far faster in this layout. `contiguous` would not convert grey images.
            rows = rows.clone(memory_format=torch.channels_last)
        if rows.dtype == torch.uint8 and not self.architecture.as_given:
            rows = rows.float().div_(255)
        if self._is_external:
            return external.outputs_of(self.backbone, self.architecture, rows, self.mixed)

        low, high = self.architecture.value_range or (0, 0)
        if min(abs(low), abs(high)) > high - low > 0:  # an offset would swamp what varies
            rows = (rows - (low + high) / 2) * (2 / (high - low))
        if self.mixed and self._kind.needs_images:
            with torch.autocast(rows.device.type, torch.bfloat16):
                return cast(Tensor, self.backbone(rows)).float()
        return cast(Tensor, self.backbone(rows))

    def from_maps(self, maps: Tensor) -> Tensor:
        """Return the outputs for the backbone's `maps`, which is the second half of `forward`."""
        if self.head is None:
            assert self.pooled
            outputs, _ = self.pooled(maps)
        elif isinstance(self.head, heads.Dense):
            hidden = self.head.hidden(self._head_inputs(maps), self.mixed)
            outputs = self.head[-1](hidden)
        else:
            outputs = self.head(self._head_inputs(maps))
        return self.finish(outputs)

    def _head_inputs(self, maps: Tensor) -> Tensor:
        """Pool the maps, or flatten them if the head takes every cell."""
        if maps.ndim == 4 and self._kind.needs_images and maps.shape[1] == self._head_width:
            return self._kind.pool(maps)
        return maps.flatten(1)

    def finish(self, outputs: Tensor) -> Tensor:
        """Scale the head's outputs to unit length, if they are for a covariance classifier."""
        if self.architecture.head == "covariance":
            return nn.functional.normalize(outputs, dim=-1)
        return outputs

    def features(self, rows: Tensor) -> Tensor:
        """Return the m × d inputs of `last_layer`, which turns them into the outputs.

        Where that layer is an identity, as for a user's module, these are the outputs themselves.
        """
        if isinstance(self.last_layer, nn.Linear):
            return self.activations(rows).features
        return self.from_maps(self.maps(rows))

    def embed(self, rows: Tensor) -> Tensor:
        """Return the m × d inputs of the last linear layer, even if it is inside a user's module.

        Unlike `features`, they need not be something that `last_layer` can classify.
        """
        return self.activations(rows).features

    def activations(self, rows: Tensor) -> Activations:
        """Return the outputs, with the features and the feature maps of the same pass."""
        if self.architecture.head == "covariance":
            maps = self.maps(rows)
            outputs = self.from_maps(maps)
            return Activations(outputs, outputs, self._if_feature_maps(maps))

        classifier = self.last_layer
        if not isinstance(classifier, nn.Linear):
            return trace(self, lambda: self(rows))

        maps = self.maps(rows)
        if self.pooled:
            logits, maps = self.pooled(maps)
            return Activations(logits, maps.mean((2, 3)), maps, classifier.weight)
        features = self._head_inputs(maps)
        class_weights: Tensor | None = classifier.weight
        if isinstance(self.head, heads.Dense):
            features = self.head.hidden(features, self.mixed)
            class_weights = None  # a hidden layer lies between them and the maps
        feature_maps = self._if_feature_maps(maps)
        return Activations(classifier(features), features, feature_maps, class_weights)

    def _if_feature_maps(self, maps: Tensor) -> Tensor | None:
        """Return the backbone's output if that is feature maps of images, and otherwise None."""
        return maps if self._kind.needs_images and maps.ndim == 4 else None

    @property
    def last_layer(self) -> nn.Module:
        """The linear classifier that turns `features` into the outputs, or else an identity."""
        if self.architecture.head == "linear":
            if isinstance(self.head, heads.Dense):
                return self.head[-1]
            if isinstance(self.head, nn.Linear):
                return self.head
            if self.pooled:
                return self.pooled.classifier
        return nn.Identity()

    def penalised(self, loss: Tensor) -> Tensor:
        """Return a mean loss, plus the L1 penalty of ``model.sparsity`` if there is one."""
        if isinstance(self.head, heads.Piecewise) and self.architecture.sparsity:
            return loss + self.architecture.sparsity * self.head.l1_norm()
        return loss

    def with_twin(self) -> list["Network"]:
        """Return this network, and its twin if it has one."""
        return [self] if self.twin is None else [self, self.twin]

    def placed(self, device: str, precision: str) -> Self:
        """Move the network to a device, set its precision, and return it.

        Under ``mixed``, the backbone and a wide first layer multiply in bfloat16. The weights stay
        in float32, and so do the last layer and all that follows it.
        """
        for network in self.with_twin():
            network.mixed = precision == "mixed"
        return self.to(device)

    def load(self, weights: Tensors) -> Self:
        """Load the shared and the fixed weights, and return the network.

        Buffers that are not saved go back to their initial values, so that nothing remains of the
        rows that the network saw last.
        """
        self.load_state_dict(self.layout.to_state(weights))
        self._loaded_fixed = {name: weights[name] for name in self.layout.fixed}
        for name, initial in self._initial_unsaved.items():
            layer_name, _, buffer_name = name.rpartition(".")
            device = next(self.parameters()).device
            setattr(self.get_submodule(layer_name), buffer_name, initial.to(device, copy=True))
        return self

    def check_fixed(self) -> None:
        """Refuse to go on if training has written to a tensor that the sites do not share."""
        if not self._loaded_fixed:
            return
        current = self.layout.to_weights(self.state_dict(), self._loaded_fixed)
        changed = [
            name
            for name, loaded in self._loaded_fixed.items()
            if not same_bits(loaded, current[name])
        ]
        if changed:
            raise Refusal(
                f"the network has changed {some(changed, 3)}, which its trial took for constant. "
                "Have it write to them in every training step, if only with .add_(0)."
            )

    @override
    def train(self, mode: bool = True) -> Self:
        """Set the mode, except of the layers that the user's factory means to stay in eval mode."""
        super().train(mode)
        for layer in self._layers_in_eval:
            layer.eval()
        return self

    @override
    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield only the parameters that train, so that each is among the shared weights."""
        for name, parameter in super().named_parameters(*args, **kwargs):
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                yield name, parameter


def _build_backbone(architecture: Architecture) -> BuiltBackbone:
    build = backbone_of(architecture.name).build
    normalise = architecture.pretrained and not architecture.normalised
    if build is None:
        return external.build(architecture, normalise), 0, architecture.outputs
    return build(architecture.shape, architecture.pretrained, normalise)


def _build_head(architecture: Architecture, width: int) -> nn.Module | None:
    """Return the head for ``width`` inputs, or None if a `heads.PooledHead` takes its place."""
    name = architecture.name
    hidden = architecture.hidden
    outputs = architecture.outputs
    if architecture.pooled and architecture.head == "linear":
        return None
    if backbone_of(name).build is None:  # an external network has its own last layer
        return nn.Identity()
    if name == "fourier":
        return heads.Fourier(width, hidden, outputs)
    if name == "piecewise":
        pieces = architecture.pieces or heads.Pieces()
        return heads.Piecewise(
            width, hidden, outputs, pieces, architecture.dropout, architecture.skip
        )
    if name in SHALLOW:
        widths = [width, outputs] if name == "linear" else [width, hidden, outputs]
        return heads.Shallow(widths, architecture.dropout, architecture.scaling)
    if not hidden:
        return nn.Linear(width, outputs)
    return heads.Dense(width, hidden, outputs)


class Model(nn.Module):
    """The network, followed by the covariance classifier if it has one. It gives class scores."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.network = Network(architecture)
        self.classifier: nn.Module = nn.Identity()
        if architecture.head == "covariance":
            self.classifier = CovarianceClassifier(architecture.classes, architecture.dim)

    @override
    def forward(self, rows: Tensor) -> Tensor:
        return cast(Tensor, self.classifier(self.network(rows)))


def state_of(network: Network, names: Iterable[str] | None = None) -> Tensors:
    """Return a copy on the CPU of the named weights; by default, those that the sites share."""
    if names is None:
        names = network.layout.shared
    weights = network.layout.to_weights(network.state_dict(), names)
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}


def infer(
    network: nn.Module,
    rows: Rows,
    method: str = "forward",
    threads: int = 1,
    transform: Callable[[Tensor], Tensor] = lambda batch: batch,
) -> Tensor:
    """Return a network's outputs for any number of rows, on the CPU.

    Args:
        network: Any module, which is left in eval mode.
        rows: The rows, on any device.
        method: The name of the network's method that takes a batch.
        threads: How many to use. Each takes whole batches, so their number changes no bit.
        transform: Is applied to each batch first. One that draws needs a single thread.
    """
    network.eval()
    device = next(network.parameters()).device
    max_values = _VALUES_PER_PASS_ON_GPU if device.type == "cuda" else _VALUES_PER_PASS
    batch_size = max(1, min(max_values // math.prod(rows.shape[1:]), _ROWS_PER_PASS))
    batches = rows.split(batch_size)

    def run_batch(batch: Tensor) -> Tensor:
        with torch.no_grad():
            outputs: Tensor = getattr(network, method)(transform(batch.to(device)))
            return outputs.cpu()

    with exact_on(device.type), ExitStack() as stack:
        if user_code.is_loaded():  # a user's network may draw random numbers even in eval mode
            stack.enter_context(seeded(generator(0, "inference"), device.type))
        if threads > 1 and len(rows) > batch_size and not isinstance(rows, LazyRows):
            run_pinned = repeatable(device.type)(run_batch)  # each thread has its own settings
            with one_thread(), ThreadPoolExecutor(threads, "infer") as pool:
                return torch.cat(list(pool.map(run_pinned, batches)))
        return _concatenate(map(run_batch, batches), len(rows), batch_size)


def _concatenate(blocks: Iterator[Tensor], row_count: int, block_size: int) -> Tensor:
    """Copy blocks into one tensor as they are made.

    Small blocks that stayed in a list would keep the freed batches between them in memory.
    """
    first = next(blocks)
    result = first.new_empty(row_count, *first.shape[1:])
    for destination, block in zip(result.split(block_size), chain([first], blocks), strict=True):
        destination.copy_(block)
    return result
