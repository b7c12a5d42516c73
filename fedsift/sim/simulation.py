"""Build the simulated sites from a config, and choose the settings that depend on the data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsift.config.parse import parse
from fedsift.config.schema import Config
from fedsift.data.evidence import NO_LABEL, is_informative
from fedsift.data.labels import in_order
from fedsift.data.site_data import SiteData
from fedsift.errors import InputError, some
from fedsift.models.backbones import BACKBONES
from fedsift.models.card import ModelCard
from fedsift.models.device import choose_device
from fedsift.models.network import Architecture
from fedsift.registry import STRATEGIES
from fedsift.seeds import generator
from fedsift.sim.noise import site_rates, spoil
from fedsift.sim.partitions import partition
from fedsift.sim.pool import Indices, Pool, load_pool
from fedsift.sim.scoring import Scorer, Truth

MAX_COVARIANCE_VALUES = 2**25


@dataclass(frozen=True)
class Simulation:
    config: Config
    card: ModelCard
    sites: dict[str, SiteData]  # those that hold rows
    scorer: Scorer  # alone in holding true labels
    notes: list[str]


def simulate(config: Config) -> Simulation:
    """Load, share out and spoil the data. Bad input is refused here, before anything starts."""
    device = choose_device(config.device)
    notes: list[str] = []
    pool = load_pool(config.data, config.seed, notes)
    config = _suited(config, pool, device)

    members = _members(pool, config)
    if empty := [name for name, rows in members.items() if not len(rows)]:
        notes.append(f"Skipped, as they hold no rows: {', '.join(empty)}.")
    members = {name: rows for name, rows in members.items() if len(rows)}
    rates = site_rates(config.noise, len(members), generator(config.seed, "noise rates"))
    sites = {}
    for (name, rows), rate in zip(members.items(), rates, strict=True):
        features, labels = pool.features[rows], pool.labels[rows]
        evidence = spoil(config.noise, rate, labels, features, len(pool.classes), config.seed, name)
        files = None if pool.files is None else pool.files[rows]
        sites[name] = SiteData(name, features, evidence, pool.rows[rows], files)
    _check_labels(list(sites.values()), pool, notes)

    # Labels that were spoiled on purpose are scored against what they were before.
    known = pool.labels if pool.truth is None and config.noise.kind != "none" else pool.truth
    truths = {
        name: Truth.of(sites[name], known[rows])
        for name, rows in members.items()
        if known is not None
    }
    card = ModelCard(
        architecture=Architecture(
            **config.model.model_dump(),
            shape=pool.features.shape[1:],
            head=STRATEGIES[config.strategy.name].head,
            classes=len(pool.classes),
        ),
        classes=pool.classes,
        encoder=pool.encoder,
    )
    scorer = Scorer(card, device, pool.test_features, pool.test_labels, truths)
    return Simulation(config, card, sites, scorer, notes)


def _suited(config: Config, pool: Pool, device: str) -> Config:
    """Return the config with the model, the device and the defaults that suit them."""
    shape = pool.features.shape[1:]
    images = len(shape) == 3
    name = config.model.name
    if name == "auto":
        name = "cnn" if images and (shape[0] > 1 or max(shape[1:]) > 28) else "mlp"
    backbone = BACKBONES[name]
    if not images and backbone.needs_images:
        raise InputError(f"model.name={name} needs images, but the data is a table. Use mlp.")
    if not images and config.trainer.augment not in (None, "none"):
        raise InputError("trainer.augment needs images, but the data is a table.")
    defaults: dict[str, Any] = {
        "model.hidden": backbone.hidden,
        "model.dim": max(backbone.dim, min(len(pool.classes), 128)),  # a direction for each class
        "trainer.augment": "none" if name == "mlp" else "crop-flip",
        **STRATEGIES[config.strategy.name].defaults.get(name, {}),
    }
    if not pool.mirrors:
        defaults["trainer.augment"] = "crop" if "crop" in defaults["trainer.augment"] else "none"
    settings = defaults | config.flat() | {"model.name": name, "device": device}
    values = len(pool.classes) * int(settings["model.dim"]) ** 2
    if STRATEGIES[config.strategy.name].head == "covariance" and values > MAX_COVARIANCE_VALUES:
        raise InputError(
            f"model.dim: the class covariances would hold {values:,} values; "
            f"the limit is {MAX_COVARIANCE_VALUES:,}."
        )
    return parse(settings)


def _members(pool: Pool, config: Config) -> dict[str, Indices]:
    """Return the rows of each site."""
    if pool.sites is None:
        assert config.sites.count
        digits = len(str(config.sites.count - 1))
        names = [f"site-{number:0{digits}}" for number in range(config.sites.count)]
        owners = partition(pool.labels, config.sites, generator(config.seed, "partition"))
    else:
        names = in_order(set(pool.sites.tolist()))
        places = {name: place for place, name in enumerate(names)}
        owners = np.array([places[name] for name in pool.sites.tolist()])
    ends = np.bincount(owners, minlength=len(names)).cumsum()
    return dict(zip(names, np.split(owners.argsort(kind="stable"), ends[:-1]), strict=True))


def _check_labels(sites: list[SiteData], pool: Pool, notes: list[str]) -> None:
    evidence = np.concatenate([site.evidence for site in sites])
    informative = is_informative(evidence)
    if not informative.any():
        raise InputError("No training row has a label. Lower noise.rate or raise data.limit.")
    if unlabelled := int((pool.labels == NO_LABEL).sum()):
        notes.append(f"{unlabelled:,} training rows have no label; the audit suggests one.")
    counts = evidence[informative].sum(0)
    for rows, words in enumerate(["no training row", "only one training row"]):
        if rare := [repr(pool.classes[j]) for j in np.flatnonzero(counts == rows)]:
            notes.append(f"Classes with {words}: {some(rare)}.")
    if not len(pool.test_labels):
        notes.append("There are no test rows, so accuracy is not measured.")
