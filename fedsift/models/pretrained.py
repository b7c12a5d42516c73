"""The first weights: random, or a pretrained ResNet-18's from a file or from Hugging Face."""

from functools import lru_cache

import safetensors.torch
from torch import Tensor, nn

from fedsift.config.schema import Config
from fedsift.core.errors import InputError, some
from fedsift.core.tensors import Tensors
from fedsift.models.hub import WEIGHTS, fetch
from fedsift.models.network import Architecture, Network, state_of

DEFAULT_WEIGHTS = "timm/resnet18.a1_in1k"


def starting_weights(architecture: Architecture, config: Config) -> Tensors:
    network = Network(architecture, config.seed)
    if config.model.pretrained:
        for each in filter(None, (network, network.twin)):
            load_pretrained(each.backbone, config.model.weights or DEFAULT_WEIGHTS)
    return state_of(network)


def load_pretrained(backbone: nn.Module, source: str) -> None:
    """Fill a backbone from a safetensors file that has torchvision's names, as timm's does."""
    stored, state = _read(source), backbone.state_dict()
    wanted = [name for name in state if not name.endswith("num_batches_tracked")]
    if unfit := [n for n in wanted if n not in stored or stored[n].shape != state[n].shape]:
        raise InputError(
            f"model.weights: {source} is not a ResNet-18. Missing or of another shape: "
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
