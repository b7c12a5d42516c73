"""Pretrained weights for ResNet-18, from a file or from Hugging Face."""

from functools import lru_cache

import safetensors.torch
from torch import Tensor, nn

from fedsift.errors import InputError, some
from fedsift.models.hub import WEIGHTS, fetch

DEFAULT_WEIGHTS = "timm/resnet18.a1_in1k"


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
