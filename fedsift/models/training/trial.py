"""Try a user's or a library's network before a run starts: one training step, on a few rows.

The trial refuses a network that cannot train, finds the tensors that training leaves alone, and
warns of mistakes that would otherwise only show as a poor model.
"""

from collections.abc import Iterator
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.config.user_code import is_reference
from fedsift.core.errors import some
from fedsift.core.seeds import generator
from fedsift.methods.losses import cross_entropy
from fedsift.models.device import repeatable, seeded
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.backbones import backbone_of
from fedsift.models.networks.external import NetworkError, explain_failures, flags_and_counts
from fedsift.models.networks.network import Network, infer, state_of
from fedsift.models.networks.roles import Role, is_storable, same_bits, unsaved_buffers
from fedsift.models.training.loop import BATCH_NORMS, take_steps
from fedsift.models.training.optimizers import optimizer_for

TRIAL_ROWS = 6
_WATCHED_BATCHES = 128  # for a network that counts its batches, and may write only on some


def run_trial(
    architecture: Architecture, config: Config, notes: list[str], rows: Tensor | None = None
) -> Architecture:
    """Return the architecture with what the trial has found. fedsift's own networks need none.

    Args:
        architecture: The network to try.
        config: The run's settings, for the seed and the optimiser.
        notes: Gets a line for each warning.
        rows: Up to `TRIAL_ROWS` encoded rows. Without any, random ones are used.

    Raises:
        NetworkError: With the cause, if the network cannot train on such rows.
    """
    if backbone_of(architecture.name).build:
        return architecture
    architecture = replace(architecture, seed=config.seed, fixed={})
    network = Network(architecture)  # this imports the user's code, which `seeded` must know of
    with repeatable(), seeded(generator(0, "trial")):
        are_real = rows is not None
        if rows is None:
            rows = _random_rows(architecture)
        rows = rows[torch.arange(TRIAL_ROWS) % len(rows)]  # repeat them if they are too few
        network = _with_working_dtype(network, rows, are_real)
        with explain_failures(network.architecture, "in a training step"):
            fixed, warnings = _train(network, rows, config)
            if is_reference(architecture.name):  # the user's own code, which the user can mend
                warnings += _likely_mistakes(network, rows)
                notes += [f"The network {warning}" for warning in warnings]
        with explain_failures(network.architecture, "as it is saved and loaded"):
            _save_and_load(network)
    state = network.state_dict()
    fixed_shapes = {name: tuple(state[name].shape) for name in fixed}
    return replace(network.architecture, fixed=fixed_shapes)


def _random_rows(architecture: Architecture) -> Tensor:
    """Return numbers from 0 to 1, which suit tables, images and ids alike."""
    rows = torch.rand(TRIAL_ROWS, *architecture.shape)
    return rows if architecture.row_dtype.is_floating_point else rows.round()


def _with_working_dtype(network: Network, rows: Tensor, are_real: bool) -> Network:
    """Return a network that scores these rows: as they are, or else in the type of its weights."""
    architecture = network.architecture
    try:
        _check_scores(network, rows, are_real)
    except NetworkError:
        weight_dtypes = [
            weight.dtype for weight in network.backbone.parameters() if weight.is_floating_point()
        ]
        takes_integers = architecture.as_given and not architecture.row_dtype.is_floating_point
        if takes_integers or not weight_dtypes or weight_dtypes[0] == architecture.row_dtype:
            raise
        dtype = str(weight_dtypes[0]).removeprefix("torch.")
        network = Network(replace(architecture, dtype=dtype))
        _check_scores(network, rows, are_real)
    return network


def _check_scores(network: Network, rows: Tensor, are_real: bool) -> None:
    """Raise a `NetworkError` if the network cannot score these rows, or gives NaN for real ones."""
    with explain_failures(network.architecture):
        start = state_of(network, network.layout.roles)
        infer(network, rows[:2])  # a batch of another size, which no dimension can match by chance
        scores = infer(network, rows)
        network.load(start)  # as a site does before it trains
    if are_real and scores.isnan().any():
        raise NetworkError(f"model.name: {network.architecture.name} gives NaN before training.")


def _train(network: Network, rows: Tensor, config: Config) -> tuple[list[str], list[str]]:
    """Take one step. Return the names of the tensors that it leaves alone, and any warnings."""
    network.train()
    detector = _WriteDetector(network)
    unused = _take_one_step(network, rows, config)
    _provoke_rare_writes(network, rows, detector)

    untouched = detector.untouched()
    # A buffer that may have been written is shared, to be safe. Not so under differential privacy,
    # where sharing it would add noise to what may be a constant.
    if not config.privacy.epsilon:
        untouched -= detector.buffers_of_writing_layers()

    warnings = []
    if unused:
        warnings.append(f"has parameters that got no gradient in its trial: {_name_list(unused)}.")
    unsaved = [key for key in unsaved_buffers(network) if key not in untouched]
    if unsaved:
        warnings.append(
            f"writes to buffers with persistent=False, which are neither shared nor stored: "
            f"{_name_list(unsaved)}."
        )
    return [key for key in network.layout.roles if key in untouched], warnings


def _take_one_step(network: Network, rows: Tensor, config: Config) -> list[str]:
    """Take one step of the run's optimiser. Return the parameters that got no gradient."""
    name = network.architecture.name
    outputs = network.architecture.outputs
    targets = torch.eye(outputs)[torch.arange(len(rows)) % outputs]
    losses = [cross_entropy(member(rows), targets) for member in network.with_twin()]
    loss = torch.stack(losses).sum()
    if loss.requires_grad:
        take_steps([loss], None)
    parameters = dict(network.named_parameters())
    unused = [key for key, weight in parameters.items() if weight.grad is None]
    if len(unused) == len(parameters):
        raise NetworkError(f"model.name: no gradient reaches any parameter of {name}.")
    optimizer_for(network, config, 1).step()
    return unused


@torch.no_grad()
def _provoke_rare_writes(network: Network, rows: Tensor, detector: "_WriteDetector") -> None:
    """Run more batches through a network that may write to a buffer on only some of them."""
    counts_batches = bool(detector.untouched()) and detector.counts_batches()
    for _ in range(_WATCHED_BATCHES):
        if not (counts_batches or detector.skipped_layers):
            break
        for member in network.with_twin():
            member(rows)


class _WriteDetector:
    """Detects a network's writes to the tensors that no optimiser moves.

    Attributes:
        skipped_layers: The training layers with buffers that no batch has reached yet, as under
            stochastic depth.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._first_flags = self._flags()
        # Both the version and the values are compared. BatchNorm writes without raising the
        # version, and another write may leave the values as they were.
        self._before = {
            name: (tensor, tensor._version, tensor.detach().to_dense().clone())
            for name, tensor in self._tensors().items()
            if network.layout.roles.get(name) is not Role.TRAINED
        }
        self.skipped_layers = {
            layer
            for layer in network.backbone.modules()
            if layer is not network.backbone and layer.training and list(layer.buffers(False))
        }
        for layer in self.skipped_layers:
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hook
                layer.register_forward_pre_hook(lambda layer, _: self.skipped_layers.discard(layer))

    def buffers_of_writing_layers(self) -> set[str]:
        """Return the saved buffers of each inner layer that has written to any of its buffers.

        A fused kernel may write to them all, and leave no trace where a value stays the same.
        """
        layers = {name.rpartition(".")[0] for name in self._written()}
        layers -= {"backbone", "twin.backbone"}
        buffers = dict(self._network.named_buffers()).keys() & self._network.layout.roles.keys()
        return {name for name in buffers if name.rpartition(".")[0] in layers}

    def untouched(self) -> set[str]:
        """Return the names of the tensors that nothing has written to, or would train."""
        current = self._tensors()
        names = set()
        for name, (tensor, version, values) in self._before.items():
            unwritten = current[name] is tensor and tensor._version == version
            if unwritten and not tensor.requires_grad and same_bits(tensor.to_dense(), values):
                names.add(name)
        return names

    def counts_batches(self) -> bool:
        """Say whether anything but BatchNorm keeps a count, in a tensor or a plain attribute."""
        counters = [name for name in self._written() if self._before[name][0].numel() == 1]
        has_counter = any(not name.endswith("num_batches_tracked") for name in counters)
        return has_counter or self._flags() != self._first_flags

    def _written(self) -> set[str]:
        return self._before.keys() - self.untouched()

    def _tensors(self) -> dict[str, Tensor]:
        state = self._network.state_dict(keep_vars=True)
        saved = {name: state[name] for name in self._network.layout.roles}
        return saved | unsaved_buffers(self._network)

    def _flags(self) -> list[dict[str, int]]:
        return [flags_and_counts(layer) for layer in self._network.modules()]


@torch.no_grad()
def _likely_mistakes(network: Network, rows: Tensor) -> Iterator[str]:
    """Yield what seems amiss, each as the rest of a sentence about the network."""

    def outputs(indices: list[int], seed: int = 0) -> Tensor:
        with seeded(generator(seed, "trial")):
            return network.maps(rows[indices])

    def differ(first: Tensor, second: Tensor) -> bool:
        return not torch.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)

    network.eval()
    reference = outputs([0, 1, 2, 3])
    if differ(reference, outputs([0, 1, 2, 3], seed=1)):
        yield (
            "gives random outputs in eval mode, so its predictions and the audit are noisy. If it "
            "calls functional.dropout, pass training=self.training."
        )
    depends_on_later = differ(reference[:2], outputs([0, 1, 4, 5])[:2])
    depends_on_earlier = differ(reference[2:], outputs([4, 5, 2, 3])[2:])
    if depends_on_later or depends_on_earlier:
        yield (
            "mixes the rows of a batch, so a prediction depends on the rows beside it. An LSTM or "
            "attention layer may lack batch_first=True, or a reduction may run over dimension 0."
        )
    if reference.min() >= 0 and torch.allclose(reference.sum(1), torch.ones(()), atol=1e-2):
        yield "seems to end in a softmax, which makes it learn poorly. Return the logits."
    moving = _frozen_with_moving_statistics(network)
    if moving:
        yield (
            f"has frozen BatchNorm layers whose statistics still follow the rows: "
            f"{_name_list(moving)}. To keep those too, call .eval() on the layers in the factory."
        )


def _frozen_with_moving_statistics(network: Network) -> list[str]:
    """Return the BatchNorm layers whose weights are frozen, but not their running statistics."""
    return [
        name
        for name, layer in network.train().backbone.named_modules()
        if isinstance(layer, BATCH_NORMS)
        and layer.training
        and layer.track_running_stats
        and layer.affine
        and not layer.weight.requires_grad
    ]


def _save_and_load(network: Network) -> None:
    """Refuse now what would fail in the first exchange, or as the finished model is written."""
    built = Network(network.architecture)
    state = {name: value for name, value in network.state_dict().items() if is_storable(value)}
    built_names = built.state_dict().keys()
    new = [name for name in state if name not in built_names]
    if new:
        raise NetworkError(
            f"model.name: {network.architecture.name} makes tensors as it trains: "
            f"{_name_list(new)}. Register them when it is built."
        )
    built.load(state_of(network, network.layout.roles))
    # safetensors cannot store every type, so try one value of each.
    dtypes = {tensor.dtype for tensor in state.values()}
    safetensors.torch.save({str(dtype): torch.zeros(1, dtype=dtype) for dtype in dtypes})


def _name_list(names: list[str]) -> str:
    """Name tensors or layers as the user's own network does."""
    return some([name.removeprefix("backbone.") for name in names], 4)
