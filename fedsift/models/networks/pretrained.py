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
from fedsift.models.networks.backbones import LIBRARY, backbone_of
from fedsift.models.networks.network import Architecture, Network, state_of
from fedsift.models.networks.roles import Layout, is_storable
from fedsift.models.networks.whole import default_weights


@dataclass(frozen=True)
class StartingWeights:
    """What a run begins with. Only ``shared`` is given to its strategy."""

    layout: Layout
    shared: Tensors
    fixed: Tensors

    @classmethod
    def of(cls, architecture: Architecture, config: Config) -> Self:
        network = _starting_network(architecture, config)
        return cls(network.layout, state_of(network), state_of(network, network.layout.fixed))

    def whole(self, model: Tensors) -> Tensors:
        """Return the state of a `Model` as it is scored and stored, from a strategy's weights."""
        if self.layout.is_plain:
            return model
        state = self.layout.to_state(self.fixed | strip_prefix("network", model))
        return model | add_prefix("network", state)


def starting_weights(architecture: Architecture, config: Config) -> Tensors:
    """Return the weights that a strategy begins with."""
    return state_of(_starting_network(architecture, config))


def _starting_network(architecture: Architecture, config: Config) -> Network:
    network = Network(architecture, config.seed)
    if config.model.pretrained:
        source = config.model.weights or default_weights(architecture.name)
        for each in filter(None, (network, network.twin)):
            library = backbone_of(architecture.name) is LIBRARY
            load_pretrained(each.backbone[-1] if library else each.backbone, source, architecture)  # type: ignore[index]
    return network


def load_pretrained(backbone: nn.Module, source: str, architecture: Architecture) -> None:
    """Fill it from a safetensors file that has its names. A last layer may differ in size."""
    stored = _read(source)
    state = {n: t for n, t in backbone.state_dict(keep_vars=True).items() if is_storable(t)}
    found = {id(state[name]): stored[name] for name in state if name in stored}
    # A file need hold a tied tensor under only one of its names.
    stored = {name: found[id(t)] for name, t in state.items() if id(t) in found}
    wanted = [name for name in state if not name.endswith("num_batches_tracked")]
    unfit = [n for n in wanted if n not in stored or stored[n].shape != state[n].shape]
    last = [n for n in wanted[-2:] if n in unfit and state[n].shape[:1] == (architecture.outputs,)]
    wanted = [name for name in wanted if name not in last]
    if unfit := [name for name in unfit if name not in last]:
        raise InputError(
            f"model.weights: {source} is not a {architecture.name}. Missing or of another shape: "
            f"{some(unfit, 3)}."
        )
    backbone.load_state_dict({name: stored[name] for name in wanted}, strict=False)


@lru_cache(maxsize=1)
def _read(source: str) -> dict[str, Tensor]:
    path = source if source.endswith(".safetensors") else fetch(source, "model.weights") / WEIGHTS
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"model.weights: cannot read {source} ({error}).") from None


WEIGHTS = "model.safetensors"  # other formats are pickles


def fetch(model: str, key: str, revision: str | None = None, anew: bool = False) -> Path:
    """Return the folder of a model's weights and settings. A cached one needs no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    try:
        needed = WEIGHTS, "config.json"
        cached = [try_to_load_from_cache(model, name, revision=revision) for name in needed]
        if all(isinstance(path, str) for path in cached) and not anew:
            return Path(str(cached[0])).parent
        before_download(model)
        # The weights come last, so that their presence shows that the rest is there.
        for files in (["*.json", "*.txt", "*.model"], [WEIGHTS]):
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except DownloadSkippedError:
        raise
    except Exception as error:  # the hub's errors share no base class
        cause = "it is not in the cache, and Hugging Face cannot be reached"
        root = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if isinstance(root, HfHubHTTPError | HFValidationError):
            cause = "it is no folder, and Hugging Face serves no model of that name"
        raise InputError(
            f"{key}: could not fetch {model}: {cause}. Run once with a network, or download "
            f"it elsewhere and set {key} to its path."
        ) from None
    if not (folder / WEIGHTS).exists():
        raise InputError(f"{key}: {model} has no {WEIGHTS}, and pickled weights are never loaded.")
    return folder
