"""Fill in the settings that depend on the data. Start at `resolve_defaults`.

`config.origins` states which origin wins over which, and `_with_defaults` lists them in that order.
"""

import math
from dataclasses import replace
from typing import Any

from fedsift.client.trainers.choice import REASONS
from fedsift.config.origins import Layer, Origin, merge_layers
from fedsift.config.pairs import base_strategy
from fedsift.config.parse import fields, parse_layers
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import Config
from fedsift.core.arrays import MAX_FEATURE_BYTES
from fedsift.core.errors import InputError, nearest, some
from fedsift.core.notes import add_note, add_notes
from fedsift.core.stats import DatasetInfo
from fedsift.models.device import has_bfloat16
from fedsift.models.networks.backbones import SHALLOW, backbone_of
from fedsift.server.architecture import check_model
from fedsift.strategies.choice import sites_in_a_round, strategy_for, why_open

# Grey images up to this side length get an MLP, as resnet6 would pool them to almost nothing.
_MAX_MLP_IMAGE_SIDE = 16
_MAX_PRIVATE_MLP_IMAGE_SIDE = 28  # the same under differential privacy

_TABLE_ROW_BUDGET = 2_000_000  # rows × rounds, above which a table gets fewer rounds
_MIN_TABLE_ROUNDS = 10

_FEW_PRIVATE_SITES = 100  # in a round; with fewer, noise that hides a site tends to drown their sum

MIN_VALUES_FOR_MIXED_PRECISION = 10_000_000  # in the images of all sites together
_MIN_MIXED_MLP_BATCH = 64  # with fewer rows, converting the MLP's weights costs what it saves


def resolve_defaults(config: Config, info: DatasetInfo, decided: dict[str, Any]) -> Config:
    """Return the config with every default filled in, after checking it against the data.

    Args:
        config: The settings, as `config.parse` returns them.
        info: The shape of a row, and each site's totals and trainer.
        decided: The defaults that the data files give, such as ``data.split``, under dotted keys.

    Raises:
        InputError: A setting does not fit the data.
    """
    sites_by_trainer = _group_sites_by_trainer(config, info)
    config = _with_strategy(config, info)
    add_notes(_trainer_notes(config, sites_by_trainer))
    config = _with_privacy_level(config, info)
    config = _with_defaults(config, info, decided, list(sites_by_trainer))
    _note_few_private_sites(config, info)

    check_model(config, info)
    strategy_for(config).check(config, info)
    _check_trainers(config, info, sites_by_trainer)
    return config


def _with_defaults(
    config: Config, info: DatasetInfo, from_files: dict[str, Any], trainers: list[str]
) -> Config:
    """Put the defaults of the data, the trainer, the strategy and the model under the config."""
    trainer_defaults = _trainer_defaults(config, info, trainers)
    model, model_origin = _choose_model(config, info, trainer_defaults)
    if model not in SHALLOW:  # a trainer's defaults for these are meant for the shallow models
        trainer_defaults.pop("model.scaling", None)
        trainer_defaults.pop("model.dropout", None)

    # In both lists, the first layer that has a key wins. The schema has the remaining defaults.
    defaults = [
        Layer(Origin.TRAINER, trainer_defaults),
        Layer(Origin.STRATEGY, _strategy_defaults(config, info, model)),
        Layer(Origin.DATA, _table_defaults(config, info)),
        Layer(Origin.MODEL, _model_defaults(info, model)),
    ]
    layers = [
        Layer(model_origin, {"model.name": model}),
        Layer(Origin.AUTO, _choose_trainer(config, trainers) | _choose_judge(config, info)),
        *config.layers(),  # the user's settings, a preset, and what they imply
        Layer(Origin.DATA, from_files),
        Layer(Origin.DATA, _adapt_augmentation(info, defaults)),
        *defaults,
    ]

    if config.precision == "auto":  # it depends on the batch size that the layers give
        settings, _ = merge_layers(layers)
        batch_size = settings.get("trainer.batch-size", config.trainer.batch_size)
        precision = "mixed" if _is_faster_mixed(config, info, model, batch_size) else "full"
        layers.insert(0, Layer(Origin.AUTO, {"precision": precision}))
    return parse_layers(layers)


def _with_choice(config: Config, key: str, value: Any, origin: Origin = Origin.AUTO) -> Config:
    """Set one key, and keep the origins of all others."""
    return parse_layers([Layer(origin, {key: value}), *config.layers()])


# The layers of defaults


def _trainer_defaults(config: Config, info: DatasetInfo, trainers: list[str]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for trainer in trainers:
        defaults |= TRAINERS[trainer].defaults(config, info)
    if len(trainers) > 1:  # they share the network, and train it in the strategy's way
        return {key: value for key, value in defaults.items() if key.startswith("model.")}
    return defaults


def _strategy_defaults(config: Config, info: DatasetInfo, model: str) -> dict[str, Any]:
    """Return the strategy's defaults for this data, on top of those that it has for this model."""
    strategy = strategy_for(config)
    for_data = strategy.defaults(config, info)
    if for_data.get("model.name", model) != model:
        # Those are for a model that the strategy did not get. Ask for those of a plain network.
        mlp = config.model.model_copy(update={"name": "mlp"})
        for_data = strategy.defaults(config.model_copy(update={"model": mlp}), info)
    for_model = strategy.model_defaults.get(backbone_of(model).like or model, {})
    return {**for_model, **for_data}


def _table_defaults(config: Config, info: DatasetInfo) -> dict[str, Any]:
    """Give a large table fewer rounds, as it takes many steps in each."""
    if not config.data.is_table() or info.images:
        return {}
    rounds = max(_TABLE_ROW_BUDGET // sum(info.rows.values()), _MIN_TABLE_ROUNDS)
    return {"rounds": min(rounds, config.rounds)}


def _model_defaults(info: DatasetInfo, model: str) -> dict[str, Any]:
    backbone = backbone_of(model)
    class_count = len(info.counts)
    return {
        "model.hidden": backbone.hidden,
        "model.dim": max(backbone.dim, min(class_count, 128)),  # a direction for each class
        "trainer.augment": "crop-flip" if backbone.needs_images else "none",
        **backbone.defaults,
    }


def _adapt_augmentation(info: DatasetInfo, defaults: list[Layer]) -> dict[str, Any]:
    """Return a milder default for ``trainer.augment``, if the usual one would harm these images."""
    settings, _ = merge_layers(defaults)
    usual = settings["trainer.augment"]
    if info.floats:  # such images have had their own transforms, and 0 need not be black
        adapted = "none"
    elif not info.mirrors:  # a mirror image of a digit or a letter is not of the same class
        adapted = usual.removesuffix("flip").rstrip("-") or "none"
    else:
        adapted = usual
    return {"trainer.augment": adapted} if adapted != usual else {}


# What "auto" becomes


def _with_strategy(config: Config, info: DatasetInfo) -> Config:
    """Choose the strategy for this data, if it is ``auto`` or if the user has left it to a trainer.

    To set any ``strategy.*`` key is to choose the strategy that has that key.
    """
    if config.strategy.name == "auto":
        return _with_choice(config, "strategy.name", "fedcova-plus" if info.images else "sift")

    is_chosen = any(
        key.startswith("strategy.") and origin is Origin.USER
        for key, origin in config.origins().items()
    )
    if is_chosen or config.trainer.name == "auto" or config.sites.trainers:
        return config
    model, _ = _choose_model(config, info, {})
    with_model = _with_choice(config, "model.name", model)  # the preference may depend on it
    preferred = TRAINERS[config.trainer.name].defaults(with_model, info).get("strategy.name")
    if preferred is None:
        return config
    return _with_choice(config, "strategy.name", preferred, Origin.TRAINER)


def _choose_model(
    config: Config, info: DatasetInfo, trainer_defaults: dict[str, Any]
) -> tuple[str, Origin]:
    """Return the name of the network, and where that choice came from."""
    if config.model.name != "auto":
        return config.model.name, config.origins()["model.name"]
    if config.model.pretrained:
        return "resnet18", Origin.IMPLIED
    if "model.name" in trainer_defaults:
        return trainer_defaults["model.name"], Origin.TRAINER
    if config.model.pooled:
        return "resnet6", Origin.IMPLIED
    strategy_defaults = strategy_for(config).defaults(config, info)
    if "model.name" in strategy_defaults:
        return strategy_defaults["model.name"], Origin.STRATEGY
    return _model_for_data(config, info), Origin.AUTO


def _model_for_data(config: Config, info: DatasetInfo) -> str:
    """Choose a convolutional network for images, unless they are grey and tiny.

    The noise of differential privacy suits smaller networks, and FedCova then does better without
    BatchNorm.
    """
    is_private = bool(config.privacy.epsilon)
    if info.images:
        channels, *sides = info.shape
        max_mlp_side = _MAX_PRIVATE_MLP_IMAGE_SIDE if is_private else _MAX_MLP_IMAGE_SIDE
        if channels > 1 or max(sides) > max_mlp_side:
            return "cnn" if is_private else "resnet6"
    if is_private and config.strategy.name == "fedcova":
        return "shallow"
    return "mlp"


def _choose_trainer(config: Config, trainers: list[str]) -> dict[str, Any]:
    """Name the trainer that all sites have picked, if it accepts every key that is set."""
    if config.trainer.name != "auto" or config.sites.trainers or len(trainers) > 1:
        return {}
    trainer = trainers[0]
    accepted = fields(TRAINERS.line(trainer).settings, "trainer.")
    if all(key in accepted for key in config.flat() if key.startswith("trainer.")):
        return {"trainer.name": trainer}
    return {}


def _choose_judge(config: Config, info: DatasetInfo) -> dict[str, Any]:
    if config.audit.judge != "auto":
        return {}
    return {"audit.judge": "kernel" if _suits_kernel_judge(config, info) else "model"}


def _suits_kernel_judge(config: Config, info: DatasetInfo) -> bool:
    strategy = base_strategy(config)
    if strategy == "solo" or info.featureless or config.privacy.per_site:  # it cannot run there
        return False
    if strategy == "sift":
        return True
    if info.images:
        pixel_values = sum(info.rows.values()) * math.prod(info.shape)
        if strategy == "fedcova-plus" or pixel_values > MAX_FEATURE_BYTES:
            return False
    return config.audit.all_rows or (config.data.is_table() and not info.graph)


def _is_faster_mixed(config: Config, info: DatasetInfo, model: str, batch_size: int) -> bool:
    """Say whether mixed precision would speed up training."""
    if config.data.is_deployed():  # the server does not know its sites' hardware
        return False
    row_count = sum(info.rows.values())
    if not info.images or row_count * math.prod(info.shape) < MIN_VALUES_FOR_MIXED_PRECISION:
        return False
    rows_per_step = min(batch_size or row_count, row_count // len(info.sites))
    is_busy_mlp = model == "mlp" and rows_per_step >= _MIN_MIXED_MLP_BATCH
    return (backbone_of(model).needs_images or is_busy_mlp) and has_bfloat16(config.device)


def _with_privacy_level(config: Config, info: DatasetInfo) -> Config:
    """Set ``privacy.level`` to ``masked`` or ``open``. The sites are always sent this key."""
    level = _choose_privacy_level(config, info)
    origin = Origin.AUTO
    if level == config.privacy.level:
        origin = config.origins().get("privacy.level", Origin.SCHEMA)
    return _with_choice(config, "privacy.level", level, origin)


def _choose_privacy_level(config: Config, info: DatasetInfo) -> str:
    privacy = config.privacy
    if privacy.level == "open":
        return "open"
    obstacle = why_open(config, info)
    if obstacle:
        needs_masks = privacy.level == "masked" or privacy.per_row or privacy.least_sites > 2
        if needs_masks:
            raise InputError(f"The sums cannot be masked, as {obstacle}.")
        add_note(f"privacy.level=open, as {obstacle}. The server sees each site's sums.")
        return "open"
    site_count = sites_in_a_round(config, info)
    if site_count < privacy.least_sites:
        raise InputError(
            f"privacy.least-sites={privacy.least_sites}, but a round has {site_count} sites."
        )
    return "masked"


def _note_few_private_sites(config: Config, info: DatasetInfo) -> None:
    """Name the likely cause of a useless model, as ``privacy.epsilon`` alone protects sites."""
    if not config.privacy.per_site:
        return
    site_count = sites_in_a_round(config, info)
    if site_count < _FEW_PRIVATE_SITES:
        add_note(
            "privacy.unit=site hides whole sites, which takes hundreds of them, and a round has "
            f"{site_count}. The noise may leave the model useless. privacy.unit=row protects each "
            "row instead, and works with few sites."
        )


# The sites' trainers


def _group_sites_by_trainer(config: Config, info: DatasetInfo) -> dict[str, list[str]]:
    """Return the sites that use each trainer, after checking the names in ``sites.trainers``."""
    for name in config.sites.trainers or {}:
        if name not in info.sites:
            hint = nearest(name, info.sites)
            raise InputError(f"sites.trainers: no site is called {name!r}. {hint}")
    sites_by_trainer: dict[str, list[str]] = {}
    for name, site in info.sites.items():
        sites_by_trainer.setdefault(site.trainer, []).append(name)
    return sites_by_trainer


def _trainer_notes(config: Config, sites_by_trainer: dict[str, list[str]]) -> list[str]:
    """Say what ``trainer.name=auto`` picked, unless all sites use the strategy's usual trainer."""
    strategy = config.strategy.name
    if set(sites_by_trainer) == {STRATEGIES.line(strategy).trainer}:
        return []
    notes = []
    for trainer, sites in sites_by_trainer.items():
        auto_sites = [site for site in sites if config.trainer_at(site) == "auto"]
        if not auto_sites:
            continue
        reason = REASONS.get(trainer, "single labels")
        note = f"trainer.name=auto picked {trainer}, for {reason}, at {some(auto_sites)}."
        best_strategy = TRAINERS.line(trainer).strategy
        if len(sites_by_trainer) == 1 and best_strategy != strategy:
            note += f" It usually does best with strategy.name={best_strategy}."
        notes.append(note)
    return notes


def _check_trainers(
    config: Config, info: DatasetInfo, sites_by_trainer: dict[str, list[str]]
) -> None:
    for trainer, names in sites_by_trainer.items():
        sites = {name: info.sites[name] for name in names}
        TRAINERS[trainer].check(config, replace(info, sites=sites))
    if config.sites.crossing == "honour":
        trainers = list(sites_by_trainer)
        if len(trainers) > 1 or not TRAINERS[trainers[0]].crosses_sites:
            raise InputError(
                "sites.crossing=honour needs pta at every site, or labelprop, "
                f"not {some(trainers)}."
            )
