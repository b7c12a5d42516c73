"""Choose the settings that depend on the data, and refuse those that do not fit it."""

import math
from dataclasses import replace
from typing import Any

from fedsift.client.trainers.choice import REASONS
from fedsift.config.parse import fields, parse
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, nearest, some
from fedsift.core.lazy_rows import MAX_FEATURE_BYTES
from fedsift.core.stats import DatasetInfo
from fedsift.models.device import has_bfloat16
from fedsift.models.networks import whole
from fedsift.models.networks.backbones import LIBRARY, RESNETS, SHALLOW, backbone_of
from fedsift.models.networks.network import Architecture, Network
from fedsift.strategies.choice import sites_in_a_round, strategy_for, why_open

MAX_COVARIANCE_VALUES = 2**25
MAX_HELD_BYTES = 4 * 2**30  # of the sites' networks, where the server holds them all

_MAX_FLAT_SIDE = 16  # of grey images that an MLP takes; resnet6 would pool them to almost nothing
_MAX_PRIVATE_FLAT_SIDE = 28
_ROW_PASSES = 2_000_000
_WORTH_MIXING = 10_000_000  # values in the images of all sites
_LEAST_MIXED_BATCH = 64  # with fewer rows, converting the MLP's weights costs what it saves


def resolve_defaults(
    config: Config, info: DatasetInfo, decided: dict[str, Any], notes: list[str]
) -> Config:
    """Return the config with every default. ``decided`` are the keys that the file has decided."""
    sites = info.sites
    for name in config.sites.trainers or {}:
        if name not in sites:
            raise InputError(f"sites.trainers: no site is called {name!r}. {nearest(name, sites)}")
    users: dict[str, list[str]] = {}
    for name, site in sites.items():
        users.setdefault(site.trainer, []).append(name)
    if config.strategy.name == "auto":
        config = parse(config.flat() | {"strategy.name": "fedcova-plus" if info.images else "sift"})
    _note_picks(config, users, notes)
    config = parse(config.flat() | {"privacy.level": _level(config, info, notes)})
    config = parse(_settings(config, info, decided, list(users)))
    _check_model(config, info)
    strategy_for(config).check(config, info)
    for trainer, names in users.items():
        TRAINERS[trainer].check(config, replace(info, sites={n: sites[n] for n in names}))
    able = len(users) == 1 and TRAINERS[trainer].crosses_sites
    if config.sites.crossing == "honour" and not able:
        raise InputError(
            f"sites.crossing=honour needs pta at every site, or labelprop, not {some(users)}."
        )
    return config


def architecture_for(config: Config, info: DatasetInfo) -> Architecture:
    """Refuse a strategy that would hold more of the sites' networks than fit the limit."""
    own = config.model.model_dump(exclude={"weights", "backbone", "resolution", "pooling"})
    head = STRATEGIES.line(config.strategy.name).head
    own |= {"shape": info.shape, "classes": len(info.counts), "normalised": info.normalised}
    architecture = Architecture(**own, head=head)
    held = Network(architecture).parameters() if strategy_for(config).per_site else ()
    size = sum(tensor.nbytes for tensor in held) * len(info.sites) * config.sites.fraction
    if size > MAX_HELD_BYTES:
        raise InputError(
            f"strategy.name={config.strategy.name} holds every site's network, {size / 2**30:.1f} "
            f"GiB in all; the limit is {MAX_HELD_BYTES // 2**30} GiB. Lower sites.fraction."
        )
    return architecture


def _level(config: Config, info: DatasetInfo, notes: list[str]) -> str:
    privacy = config.privacy
    if privacy.level == "open":
        return "open"
    if reason := why_open(config, info):
        if privacy.level == "masked" or privacy.per_row or privacy.least_sites > 2:
            raise InputError(f"The sums cannot be masked, as {reason}.")
        notes.append(f"privacy.level=open, as {reason}. The server sees each site's sums.")
        return "open"
    if (sites := sites_in_a_round(config, info)) < privacy.least_sites:
        raise InputError(
            f"privacy.least-sites={privacy.least_sites}, but a round has {sites} sites."
        )
    return "masked"


def _note_picks(config: Config, users: dict[str, list[str]], notes: list[str]) -> None:
    own = STRATEGIES.line(config.strategy.name).trainer
    for trainer, sites in users.items() if set(users) != {own} else ():
        if picked := [site for site in sites if config.trainer_at(site) == "auto"]:
            reason = REASONS.get(trainer, "single labels")
            notes.append(f"trainer.name=auto picked {trainer}, for {reason}, at {some(picked)}.")
            best = TRAINERS.line(trainer).strategy
            if len(users) == 1 and best != config.strategy.name:
                notes[-1] += f" It usually does best with strategy.name={best}."


def _settings(
    config: Config, info: DatasetInfo, decided: dict[str, Any], trainers: list[str]
) -> dict[str, Any]:
    given = config.flat()
    preferred: dict[str, Any] = {}
    for trainer in trainers:
        preferred |= TRAINERS[trainer].defaults(config, info)
    if len(trainers) > 1:  # they share the network, and the strategy's way of training it
        preferred = {key: value for key, value in preferred.items() if key.startswith("model.")}
    elif config.trainer.name == "auto" and not config.sites.trainers:
        keys = fields(TRAINERS.line(trainers[0]).settings, "trainer.")
        if all(key in keys for key in given if key.startswith("trainer.")):
            given["trainer.name"] = trainers[0]

    name, of_strategy = config.model.name, strategy_for(config).defaults(config, info)
    if name == "auto":
        usual = "resnet6"
        if not config.model.pooled:
            usual = of_strategy.get("model.name", _usual_model(config, info))
        name = "resnet18" if config.model.pretrained else preferred.get("model.name", usual)
    if name not in SHALLOW:
        preferred.pop("model.scaling", None)
        preferred.pop("model.dropout", None)
    if name != of_strategy.get("model.name", name):  # a trainer has brought its own
        as_mlp = config.model_copy(
            update={"model": config.model.model_copy(update={"name": "mlp"})}
        )
        of_strategy = strategy_for(config).defaults(as_mlp, info)
    backbone = backbone_of(name)
    defaults: dict[str, Any] = {
        "model.hidden": backbone.hidden,
        "model.dim": max(backbone.dim, min(len(info.counts), 128)),  # a direction for each class
        "trainer.augment": "crop-flip" if backbone.needs_images else "none",
        **backbone.defaults,
        **_for_own_rows(config, info),
        **strategy_for(config).model_defaults.get(backbone.like or name, {}),
        **of_strategy,
        **preferred,
    }
    if info.floats:  # such images have their own transforms, and 0 need not be black
        defaults["trainer.augment"] = "none"
    if not info.mirrors:
        unflipped = defaults["trainer.augment"].removesuffix("flip").rstrip("-")
        defaults["trainer.augment"] = unflipped or "none"
    if config.audit.judge == "auto":
        wanted = config.audit.all_rows or (config.data.is_table() and not info.graph)
        pixels = info.images * sum(info.rows.values()) * math.prod(info.shape)
        wanted = (wanted and pixels <= MAX_FEATURE_BYTES) or config.strategy.name == "sift"
        wanted = wanted and not (info.images and config.strategy.name == "fedcova-plus")
        able = config.strategy.name != "solo" and not (info.featureless or config.privacy.per_site)
        given["audit.judge"] = "kernel" if wanted and able else "model"
    settings: dict[str, Any] = defaults | decided | given | {"model.name": name}
    if config.precision == "auto":
        batch = settings.get("trainer.batch-size", config.trainer.batch_size)
        settings["precision"] = "mixed" if _gains_by_mixing(config, info, name, batch) else "full"
    return settings


def _usual_model(config: Config, info: DatasetInfo) -> str:
    """Choose a convolutional network for images, unless they are grey and tiny.

    The noise of differential privacy suits smaller networks, and FedCova then does better without
    BatchNorm.
    """
    is_private = bool(config.privacy.epsilon)
    max_flat_side = _MAX_PRIVATE_FLAT_SIDE if is_private else _MAX_FLAT_SIDE
    if info.images and (info.shape[0] > 1 or max(info.shape[1:]) > max_flat_side):
        return "cnn" if is_private else "resnet6"
    return "shallow" if is_private and config.strategy.name == "fedcova" else "mlp"


def _gains_by_mixing(config: Config, info: DatasetInfo, model: str, batch: int) -> bool:
    """The server of a deployment does not know its sites' hardware."""
    rows = sum(info.rows.values())
    large = info.images and rows * math.prod(info.shape) >= _WORTH_MIXING
    batch = min(batch or rows, rows // len(info.sites))
    suits = backbone_of(model).needs_images or (model == "mlp" and batch >= _LEAST_MIXED_BATCH)
    return large and suits and not config.data.is_deployed() and has_bfloat16(config.device)


def _for_own_rows(config: Config, info: DatasetInfo) -> dict[str, Any]:
    if not config.data.is_table() or info.images:
        return {}
    # A large table takes many steps in each round, and needs fewer of them.
    return {"rounds": min(max(_ROW_PASSES // sum(info.rows.values()), 10), config.rounds)}


def _check_model(config: Config, info: DatasetInfo) -> None:
    model, strategy = config.model, config.strategy.name
    kind = backbone_of(model.name)
    if kind is LIBRARY:
        whole.check_name(model.name)
    convolutional = kind.needs_images
    if not info.images and convolutional:
        data = "model.backbone gives vectors" if model.backbone else "the data is a table"
        raise InputError(f"model.name={model.name} needs images, but {data}. Use mlp.")
    if model.name == "piecewise" and (info.images or info.graph):
        raise InputError("model.name=piecewise is for tables, without a graph.")
    if config.data.image_size and not (info.images or model.backbone):
        raise InputError("data.image-size needs images, but the data is a table.")
    if not info.images and config.trainer.augment != "none":
        raise InputError("trainer.augment needs images, but the data is a table.")
    needs = {
        "model.pooled, which clex sets,": (model.pooled, ("resnet6", "cnn", *RESNETS)),
        "model.hidden=0": (model.hidden == 0, ("resnet6", *RESNETS)),
        "model.pretrained": (model.pretrained and kind.build, RESNETS),
        "model.dropout": (model.dropout, (*SHALLOW, "piecewise")),
        "model.sparsity": (model.sparsity, ("piecewise",)),
        "model.skip": (model.skip, ("piecewise",)),
        "model.scaling": (model.scaling != "none", SHALLOW),
    }
    for key, (is_set, models) in needs.items():
        if is_set and model.name not in models:
            raise InputError(f"{key} needs model.name={' or '.join(models)}, not {model.name}.")
    if model.name == "fourier" and strategy != "ridge":
        raise InputError(f"model.name=fourier needs strategy.name=ridge, not {strategy}.")
    if config.trainer.batch_size == 1:
        raise InputError("trainer.batch-size must be 2 or more, or 0 for all of a site's rows.")
    values = len(info.counts) * (model.dim or 0) ** 2
    if STRATEGIES.line(strategy).head == "covariance" and values > MAX_COVARIANCE_VALUES:
        raise InputError(
            f"model.dim: the class covariances would hold {values:,} values; "
            f"the limit is {MAX_COVARIANCE_VALUES:,}."
        )
