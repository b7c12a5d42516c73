"""Networks that come whole, with their own last layer: the user's, torchvision's and timm's."""

import copy
from collections import OrderedDict
from difflib import get_close_matches
from typing import Any

import torch
from torch import nn

from fedsift.config import own_code
from fedsift.core.errors import InputError, nearest
from fedsift.models.backbones import BACKBONES, IMAGENET, LikeImageNet, Shape

_TIMM = "timm/"
_LEAST_SIDE = 32  # these networks halve an image five times


def build(name: str, shape: Shape, outputs: int, normalise: bool) -> nn.Module:
    """Return it after a trial on two rows, which also sizes any lazy layers."""
    factory = own_code.resolve("model.name", name) if own_code.is_reference(name) else None
    try:
        if factory is None:
            network = _from_library(name, outputs, normalise)
        elif not isinstance(network := factory(tuple(shape), outputs), nn.Module):
            raise InputError(f"model.name: {name} returned a {type(network).__name__}, no Module.")
        else:
            network = copy.deepcopy(network)  # the factory may return the same one each time
        with torch.no_grad():
            found = network.eval()(torch.zeros(2, *shape))
    except InputError:
        raise
    except Exception as error:
        cause = own_code.traceback_of(error) or f"{type(error).__name__}: {error}"
        raise InputError(
            f"model.name: {name} fails for rows of shape {tuple(shape)} and {outputs} outputs.\n"
            f"{cause}"
        ) from error
    if getattr(found, "shape", None) != (2, outputs):
        given = list(found.shape) if torch.is_tensor(found) else f"a {type(found).__name__}"
        raise InputError(
            f"model.name: for 2 rows, {name} gives {given}, not [2, {outputs}]. Its factory is "
            "told the outputs: the classes, or under fedcova model.dim."
        )
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError(f"model.name: {name} has no weights to train.")
    return network.train()


def default_weights(name: str) -> str:
    """Return the Hugging Face model that has ImageNet's weights for a network."""
    if name in BACKBONES:
        return f"timm/{name}.a1_in1k"
    if not own_code.is_reference(name) and not _in_torchvision(name):
        from timm.models import get_pretrained_cfg

        if found := getattr(get_pretrained_cfg(name.removeprefix(_TIMM)), "hf_hub_id", None):
            return str(found)
    raise InputError(f"model.pretrained: no weights are known for {name}. Set model.weights.")


def check_name(name: str) -> None:
    """Refuse one that neither library has. With a colon, timm would fetch or read a file."""
    if _in_torchvision(name):
        return
    import timm
    from torchvision import models

    if ":" in name or not timm.is_model(name.removeprefix(_TIMM)):
        others = get_close_matches(name, BACKBONES) or [
            *models.list_models(models),
            *timm.list_models(),
        ]
        advice = nearest(name, dict.fromkeys([*BACKBONES, *others]))
        raise InputError(f"model.name: {name!r} is unknown. {advice}")


def _in_torchvision(name: str) -> bool:
    from torchvision import models  # slow to import

    return name in models.list_models(models)


def _from_library(name: str, outputs: int, normalise: bool) -> nn.Module:
    """A name is sought in torchvision and then in timm; with ``timm/`` before it, only there."""
    from torchvision import models

    expects: dict[str, Any] = IMAGENET
    if _in_torchvision(name):
        extra = {"aux_logits": False} if name in ("googlenet", "inception_v3") else {}
        network = models.get_model(name, num_classes=outputs, **extra)
        side = getattr(network, "image_size", None)
    else:
        import timm

        check_name(name)
        network = timm.create_model(name.removeprefix(_TIMM), num_classes=outputs)
        expects = network.pretrained_cfg
        side = expects["input_size"][-1] if expects.get("fixed_input_size") else None
    scale = (expects["mean"], expects["std"]) if normalise else None
    return nn.Sequential(OrderedDict(prepare=LikeImageNet(scale, _LEAST_SIDE, side), net=network))
