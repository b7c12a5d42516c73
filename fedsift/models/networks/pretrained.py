"""Pretrained weights, from a file or from Hugging Face, and a run's first weights."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import Tensor, nn

from fedsift.config.schema import Config
from fedsift.core.downloads import DownloadSkippedError, before_download
from fedsift.core.errors import InputError, some
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.backbones import LIBRARY, backbone_of
from fedsift.models.networks.external import default_weights
from fedsift.models.networks.network import Network, state_of
from fedsift.models.networks.roles import Layout, is_storable

WEIGHTS_FILE = "model.safetensors"  # Hugging Face's other formats are pickles


@dataclass(frozen=True)
class StartingWeights:
    """The weights with which a run begins.

    Attributes:
        layout: The names and roles of the network's tensors.
        shared: The weights that travel in each round. The strategy is given only these.
        fixed: The weights that training leaves alone.
    """

    layout: Layout
    shared: Tensors
    fixed: Tensors

    @classmethod
    def of(cls, architecture: Architecture, config: Config) -> Self:
        """Draw the weights from the run's seed, and load any pretrained ones."""
        network = _starting_network(architecture, config)
        return cls(network.layout, state_of(network), state_of(network, network.layout.fixed))

    def whole(self, model: Tensors) -> Tensors:
        """Add the fixed weights to a strategy's model. Return the ``state_dict`` of a `Model`."""
        if self.layout.is_plain:
            return model
        state = self.layout.to_state(self.fixed | strip_prefix("network", model))
        return model | add_prefix("network", state)


def starting_weights(architecture: Architecture, config: Config) -> Tensors:
    """Return the weights that a strategy begins with."""
    return state_of(_starting_network(architecture, config))


def _starting_network(architecture: Architecture, config: Config) -> Network:
    network = Network(architecture, config.seed)
    if not config.model.pretrained:
        return network
    source = config.model.weights or default_weights(architecture.name)
    for member in network.with_twin():
        backbone = member.backbone
        if backbone_of(architecture.name) is LIBRARY:
            backbone = backbone.get_submodule("net")  # without the layer that prepares images
        load_pretrained(backbone, source, architecture)
    return network


def load_pretrained(backbone: nn.Module, source: str, architecture: Architecture) -> None:
    """Load pretrained weights into a backbone, except a last layer that has another size.

    Args:
        backbone: Its tensors have the same names as the pretrained ones.
        source: A safetensors file, or a model on Hugging Face.
        architecture: Gives the number of outputs, by which the last layer is recognised.

    Raises:
        InputError: If any other tensor is missing, or has another shape.
    """
    in_file = _read(source)
    state = backbone.state_dict(keep_vars=True)
    state = {name: tensor for name, tensor in state.items() if is_storable(tensor)}
    # A file need hold a tied tensor under only one of its names.
    by_id = {id(tensor): in_file[name] for name, tensor in state.items() if name in in_file}
    pretrained = {name: by_id[id(tensor)] for name, tensor in state.items() if id(tensor) in by_id}

    names = [name for name in state if not name.endswith("num_batches_tracked")]
    last_layer = names[-2:]  # its weight and its bias
    loaded = {}
    mismatched = []
    for name in names:
        shape = state[name].shape
        if name in pretrained and pretrained[name].shape == shape:
            loaded[name] = pretrained[name]
        elif name not in last_layer or shape[:1] != (architecture.outputs,):
            mismatched.append(name)
    if mismatched:
        raise InputError(
            f"model.weights: {source} is not a {architecture.name}. Missing or of another shape: "
            f"{some(mismatched, 3)}."
        )
    backbone.load_state_dict(loaded, strict=False)


@lru_cache(maxsize=1)
def _read(source: str) -> dict[str, Tensor]:
    path: str | Path = source
    if not source.endswith(".safetensors"):
        path = fetch_model(source, "model.weights") / WEIGHTS_FILE
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"model.weights: cannot read {source} ({error}).") from None


def fetch_model(model: str, key: str, revision: str | None = None, anew: bool = False) -> Path:
    """Return the folder of a Hugging Face model. One that is in the cache needs no connection.

    Args:
        model: Its name on Hugging Face.
        key: The setting that named it, for error messages.
        revision: The commit or branch, by default the latest.
        anew: Whether to ask Hugging Face even if the cache has the weights and the settings.

    Raises:
        InputError: If the model cannot be downloaded, or has no safetensors file.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        needed = WEIGHTS_FILE, "config.json"
        cached = [try_to_load_from_cache(model, name, revision=revision) for name in needed]
        if all(isinstance(path, str) for path in cached) and not anew:
            return Path(str(cached[0])).parent
        before_download(model)
        # The weights come last, so that their presence shows that the rest is there.
        for files in (["*.json", "*.txt", "*.model"], [WEIGHTS_FILE]):
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except DownloadSkippedError:
        raise
    except Exception as error:  # the hub's errors share no base class
        cause = "it is not in the cache, and Hugging Face cannot be reached"
        original = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if isinstance(original, HfHubHTTPError | HFValidationError):
            cause = "it is no folder, and Hugging Face serves no model of that name"
        raise InputError(
            f"{key}: could not fetch {model}: {cause}. Run once with a network, or download "
            f"it elsewhere and set {key} to its path."
        ) from None
    if not (folder / WEIGHTS_FILE).exists():
        raise InputError(
            f"{key}: {model} has no {WEIGHTS_FILE}, and pickled weights are never loaded."
        )
    return folder
