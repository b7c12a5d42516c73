"""External networks, which bring their own last layer: the user's, torchvision's and timm's."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from difflib import get_close_matches
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsift.config import user_code
from fedsift.core.errors import InputError, nearest
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.backbones import BACKBONES, IMAGENET, LikeImageNet
from fedsift.models.networks.roles import is_storable

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_TIMM_PREFIX = "timm/"
_MIN_SIDE = 32  # these networks halve an image five times


class NetworkError(InputError):
    """The network cannot be built for such rows, or cannot train on them."""


@contextmanager
def explain_failures(architecture: Architecture, when: str = "") -> Iterator[None]:
    """Turn any failure of the network's code into a `NetworkError` that shows its cause.

    ``when`` completes the message, as in "fails in a training step".
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = user_code.traceback_of(error) or f"{type(error).__name__}: {error}"
        fails = f"fails {when}," if when else "fails"
        raise NetworkError(
            f"model.name: {architecture.name} {fails} for {architecture.dtype} rows of shape "
            f"{tuple(architecture.shape)} and {architecture.outputs} outputs.\n{cause}"
        ) from error


def build(architecture: Architecture, normalise: bool) -> nn.Module:
    """Build the network, with its lazy layers sized and each layer in the factory's mode.

    Args:
        architecture: Its ``name`` refers to a user's factory, or is a library's name for a network.
        normalise: Whether a library's network is to normalise images as in its pretraining.
    """
    name = architecture.name
    factory = user_code.resolve("model.name", name) if user_code.is_reference(name) else None
    with explain_failures(architecture):
        if factory is None:
            network = _from_library(name, architecture.outputs, normalise)
        else:
            network = factory(tuple(architecture.shape), architecture.outputs)
            if not isinstance(network, nn.Module):
                kind = type(network).__name__
                raise InputError(f"model.name: {name} returned a {kind}, no Module.")
            network = copy_network(network)  # the factory may return the same one each time

    _size_lazy_layers(network, architecture)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise NetworkError(f"model.name: {name} has no weights to train.")
    return network


@torch.no_grad()
def _size_lazy_layers(network: nn.Module, architecture: Architecture) -> None:
    """Pass made-up rows through the network, and undo what its layers have learned from them."""
    flags = {layer: flags_and_counts(layer) for layer in network.modules()}
    tensors = {layer: _tensors_of(layer) for layer in network.modules()}
    modes = {layer: layer.training for layer in network.modules()}

    # A user's own tensors may be token ids. There 0 is often padding, of which a whole row fails.
    fill_value = 1 if architecture.as_given else 0
    rows = torch.full((2, *architecture.shape), fill_value)
    with suppress(Exception):  # `models.training.trial` explains a failure
        network.eval()(rows.to(architecture.row_dtype))

    for layer in network.modules():
        layer.training = modes.get(layer, True)
    for layer, copies in tensors.items():
        if (
            flags_and_counts(layer) != flags[layer]
        ):  # it has set itself up, and would not do so again
            continue
        for name, values in copies.items():
            tensor = getattr(layer, name)
            if tensor is not None and tensor.shape == values.shape:
                tensor.copy_(values)


def flags_and_counts(layer: nn.Module) -> dict[str, int]:
    """Return a layer's plain attributes that are flags or counts."""
    return {name: value for name, value in vars(layer).items() if isinstance(value, int)}


def _tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    """Return a copy of the tensors that a layer holds itself, without those of its children."""
    named = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: tensor.clone() for name, tensor in named if is_storable(tensor)}


def copy_network(network: ModuleT) -> ModuleT:
    """Return a deep copy, also of a network that `copy.deepcopy` would refuse or untie."""
    memo: dict[int, Any] = {}  # `copy.deepcopy` takes these as the copies of the objects, by id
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


def layers_kept_in_eval(network: nn.Module) -> list[nn.Module]:
    """Return the layers that are meant to stay in eval mode while the network trains.

    Those are the frozen parts that are in eval mode, and single layers that were put in it by
    themselves. A part that trains is not among them, as libraries hand out whole pretrained
    networks in eval mode.
    """
    layers = []
    for layer in network.children():
        weights = list(layer.parameters())
        is_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
        is_singled_out = network.training and not list(layer.children())
        if not layer.training and (is_frozen or is_singled_out):
            layers.append(layer)
        else:
            layers += layers_kept_in_eval(layer)
    return layers


def outputs_of(network: nn.Module, architecture: Architecture, rows: Tensor, mixed: bool) -> Tensor:
    """Return the network's n × outputs scores in float32. If ``mixed``, it multiplies in bfloat16.

    Raises:
        NetworkError: If it gives anything else.
    """
    rows = rows.to(architecture.row_dtype, copy=True)  # it may write to them
    with torch.autocast(rows.device.type, torch.bfloat16) if mixed else nullcontext():
        outputs = _main_output(network(rows))

    expected = [rows.shape[0], architecture.outputs]
    if not isinstance(outputs, Tensor):
        actual = f"a {type(outputs).__name__}"
    else:
        if outputs.ndim == 1 and expected[0] == 1:  # the network has called ``squeeze()``
            outputs = outputs[None]
        if list(outputs.shape) == expected:
            return outputs.float()
        actual = str(list(outputs.shape))
    raise NetworkError(
        f"model.name: for {expected[0]} rows, {architecture.name} gives {actual}, not {expected}. "
        "Its factory is told the outputs: the classes, or under fedcova model.dim."
    )


def _main_output(outputs: Any) -> Any:
    """Of a network's several outputs, return the one called ``logits``, or else the first."""
    if isinstance(outputs, Mapping) and outputs:
        return outputs.get("logits", next(iter(outputs.values())))
    if isinstance(outputs, tuple | list) and outputs:
        return getattr(outputs, "logits", outputs[0])
    return outputs


def default_weights(name: str) -> str:
    """Return the Hugging Face model that has ImageNet's weights for a network."""
    if name in BACKBONES:
        return f"timm/{name}.a1_in1k"
    if not user_code.is_reference(name) and not _in_torchvision(name):
        from timm.models import get_pretrained_cfg

        pretraining = get_pretrained_cfg(name.removeprefix(_TIMM_PREFIX))
        hub_name = getattr(pretraining, "hf_hub_id", None)
        if hub_name:
            return str(hub_name)
    raise InputError(f"model.pretrained: no weights are known for {name}. Set model.weights.")


def check_name(name: str) -> None:
    """Refuse a name that neither library has, or with a colon, by which timm would load a file."""
    if _in_torchvision(name):
        return
    import timm
    from torchvision import models

    if ":" in name or not timm.is_model(name.removeprefix(_TIMM_PREFIX)):
        # A near miss of a built-in name is likelier than one of a library's many.
        others = get_close_matches(name, BACKBONES)
        if not others:
            others = [*models.list_models(models), *timm.list_models()]
        advice = nearest(name, dict.fromkeys([*BACKBONES, *others]))
        raise InputError(f"model.name: {name!r} is unknown. {advice}")


def _in_torchvision(name: str) -> bool:
    from torchvision import models  # slow to import

    return name in models.list_models(models)


def _from_library(name: str, outputs: int, normalise: bool) -> nn.Module:
    """Build a network of torchvision's, or else of timm's. The prefix ``timm/`` chooses timm."""
    from torchvision import models

    input_config: dict[str, Any] = IMAGENET
    if _in_torchvision(name):
        extra = {"aux_logits": False} if name in ("googlenet", "inception_v3") else {}
        network = models.get_model(name, num_classes=outputs, **extra)
        side = getattr(network, "image_size", None)
    else:
        import timm

        check_name(name)
        network = timm.create_model(name.removeprefix(_TIMM_PREFIX), num_classes=outputs)
        input_config = network.pretrained_cfg
        side = input_config["input_size"][-1] if input_config.get("fixed_input_size") else None
    statistics = (input_config["mean"], input_config["std"]) if normalise else None
    prepare = LikeImageNet(statistics, _MIN_SIDE, side)
    return nn.Sequential(OrderedDict(prepare=prepare, net=network))
