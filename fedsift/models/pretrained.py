"""Pretrained weights for ResNet-18, from a file or from Hugging Face."""

from functools import lru_cache

import safetensors.torch
from torch import Tensor, nn

from fedsift.errors import InputError, some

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
    path = source if source.endswith(".safetensors") else _fetch(source)
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"model.weights: cannot read {source} ({error}).") from None


def _fetch(model: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "model.safetensors")
        return cached if isinstance(cached, str) else hf_hub_download(model, "model.safetensors")
    except Exception as error:  # the hub's errors share no base class
        raise InputError(
            f"model.weights: could not fetch {model} from Hugging Face ({type(error).__name__}). "
            "Without a network, set model.weights to a .safetensors file."
        ) from None
