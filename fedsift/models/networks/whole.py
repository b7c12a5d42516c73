"""Networks that come whole, with their own last layer: the user's, torchvision's and timm's."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from difflib import get_close_matches
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsift.config import own_code
from fedsift.core.errors import InputError, nearest
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.backbones import BACKBONES, IMAGENET, LikeImageNet
from fedsift.models.networks.roles import is_storable

M = TypeVar("M", bound=nn.Module)

_TIMM = "timm/"
_LEAST_SIDE = 32  # these networks halve an image five times


class NetworkError(InputError):
    """The network cannot be built for such rows, or cannot train on them."""


@contextmanager
def explained(architecture: Architecture, when: str = "") -> Iterator[None]:
    """Turn any failure of the network's code into a `NetworkError` that shows its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = own_code.traceback_of(error) or f"{type(error).__name__}: {error}"
        fails = f"fails {when}," if when else "fails"
        raise NetworkError(
            f"model.name: {architecture.name} {fails} for {architecture.dtype} rows of shape "
            f"{tuple(architecture.shape)} and {architecture.outputs} outputs.\n{cause}"
        ) from error


def build(architecture: Architecture, normalise: bool) -> nn.Module:
    """Return the network, with its lazy layers sized and each layer in the factory's mode."""
    name = architecture.name
    factory = own_code.resolve("model.name", name) if own_code.is_reference(name) else None
    with explained(architecture):
        if factory is None:
            network = _from_library(name, architecture.outputs, normalise)
        else:
            network = factory(tuple(architecture.shape), architecture.outputs)
            if not isinstance(network, nn.Module):
                kind = type(network).__name__
                raise InputError(f"model.name: {name} returned a {kind}, no Module.")
            network = copied(network)  # the factory may return the same one each time

    _size_lazy_layers(network, architecture)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise NetworkError(f"model.name: {name} has no weights to train.")
    return network


@torch.no_grad()
def _size_lazy_layers(network: nn.Module, architecture: Architecture) -> None:
    """Pass made-up rows through the network, and undo what its layers have learned from them."""
    before = {layer: (settings_of(layer), _tensors_of(layer)) for layer in network.modules()}
    modes = {layer: layer.training for layer in network.modules()}
    # A token's id of 0 is often padding, of which a whole row need not be valid.
    rows = torch.full((2, *architecture.shape), int(architecture.as_given))
    with suppress(Exception):  # `models.training.trial` explains a failure
        network.eval()(rows.to(architecture.row_dtype))
    for layer in network.modules():
        layer.training = modes.get(layer, True)
    for layer, (settings, tensors) in before.items():
        if settings_of(layer) != settings:  # it has set itself up, and would not do so again
            continue
        for name, values in tensors.items():
            tensor = getattr(layer, name)
            if tensor is not None and tensor.shape == values.shape:
                tensor.copy_(values)


def settings_of(layer: nn.Module) -> dict[str, int]:
    """Return a layer's plain attributes that are flags or counts."""
    return {name: value for name, value in vars(layer).items() if isinstance(value, int)}


def _tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the tensors that it holds itself."""
    named = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: tensor.clone() for name, tensor in named if is_storable(tensor)}


def copied(network: M) -> M:
    """Return a deep copy, also of a network that `copy.deepcopy` would refuse or untie."""
    memo: dict[int, Any] = {}
    for layer in network.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # as under ``weight_norm``
                memo[id(value)] = value.detach().clone()
    for buffer in network.buffers():
        if isinstance(buffer, nn.UninitializedBuffer):  # as in ``LazyBatchNorm1d``
            memo[id(buffer)] = nn.UninitializedBuffer(dtype=buffer.dtype)  # type: ignore[call-arg]
    for weight in network.parameters():
        if type(weight) is nn.Parameter:  # copied as a tensor, it still shares another's memory
            values = copy.deepcopy(weight.detach(), memo)
            memo[id(weight)] = nn.Parameter(values, weight.requires_grad)
    duplicate = copy.deepcopy(network, memo)
    for weight in duplicate.parameters():
        if not weight.is_leaf:  # a TorchScript module's, whose gradient would go to the original
            weight.detach_().requires_grad_()
    return duplicate


def kept_in_eval(network: nn.Module) -> list[nn.Module]:
    """Return the layers that are meant to stay in eval mode while the network trains.

    Those are the frozen parts that are in eval mode, and single layers that were put in it by
    themselves. A part that trains is not among them, as libraries hand out whole pretrained
    networks in eval mode.
    """
    kept = []
    for layer in network.children():
        weights = list(layer.parameters())
        is_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
        is_singled_out = network.training and not list(layer.children())
        if not layer.training and (is_frozen or is_singled_out):
            kept.append(layer)
        else:
            kept += kept_in_eval(layer)
    return kept


def outputs_of(network: nn.Module, architecture: Architecture, rows: Tensor, mixed: bool) -> Tensor:
    """Return the network's n × outputs scores, in float32.

    Of several outputs, the one called ``logits`` counts, or else the first. Under ``mixed`` the
    network multiplies in bfloat16.
    """
    rows = rows.to(architecture.row_dtype, copy=True)  # it may write to them
    with torch.autocast(rows.device.type, torch.bfloat16) if mixed else nullcontext():
        found = network(rows)
    if isinstance(found, Mapping) and found:
        found = found.get("logits", next(iter(found.values())))
    elif isinstance(found, tuple | list) and found:
        found = getattr(found, "logits", found[0])

    wanted = [rows.shape[0], architecture.outputs]
    if isinstance(found, Tensor) and found.ndim == 1 and wanted[0] == 1:  # after ``squeeze()``
        found = found[None]
    if not isinstance(found, Tensor) or list(found.shape) != wanted:
        given = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise NetworkError(
            f"model.name: for {wanted[0]} rows, {architecture.name} gives {given}, not {wanted}. "
            "Its factory is told the outputs: the classes, or under fedcova model.dim."
        )
    return found.float()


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
