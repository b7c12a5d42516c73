"""Cohorts: small simulated sites that one node serves together, as `models.training.cohort` describes.

The server forms them from the round's sites alone, so the number of workers changes nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.config.schema import Config
from fedsift.core.lazy_rows import take
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.models.device import seeded
from fedsift.models.networks.backbones import SHALLOW
from fedsift.models.networks.network import Architecture, infer
from fedsift.models.training.cohort import AnyCohort, Losses
from fedsift.models.training.loop import batches, descend, epochs_of, steps_for
from fedsift.models.training.mlp_cohort import MlpCohort
from fedsift.models.training.optimizers import optimizer_for

LEAST_SITES = 32  # in a round; fewer gain little, and so keep the bits of their deployment
MOST_SITES = 32  # in a cohort
MOST_ROWS = 256  # at a site; more keep a core busy by themselves
MOST_VALUES = 2**20  # of a site's inputs and hidden units, as a cohort holds all at once
MOST_WEIGHTS = 2**18  # with more, or with convolutions, copies take longer than they save


def _is_plain_mlp(config: Config) -> bool:
    settings = config.trainer
    return config.model.name == "mlp" and settings.optimizer == "sgd" and not settings.max_gradient


def form_cohorts(
    config: Config, network: Architecture, weights: Tensors, sites: Mapping[str, SiteStats]
) -> list[list[str]]:
    """Group those of a round's ``sites`` that can train together."""
    settings, of_covariances = config.trainer, network.head == "covariance"
    shapes = [*(tensor.shape for tensor in weights.values()), *(network.fixed or {}).values()]
    light = sum(math.prod(s) if len(s) <= 2 else math.inf for s in shapes) <= MOST_WEIGHTS
    suits = (light or _is_plain_mlp(config)) and settings.augment == "none" and not network.twin
    if len(sites) < LEAST_SITES or not suits or settings.optimizer == "muon":
        return []
    width = math.prod(network.shape) + network.hidden
    width += network.classes * network.dim * of_covariances
    most_rows, trainer = min(MOST_ROWS, MOST_VALUES // width), "cova" if of_covariances else "ce"
    padded = _is_plain_mlp(config) or network.name in ("piecewise", *SHALLOW)
    alike: dict[int, list[str]] = {}
    for name, site in sorted(sites.items(), key=lambda item: (item[1].labelled, item[0])):
        small = site.labelled >= 2 and site.rows <= most_rows
        if small and site.trainer == trainer and not site.stopping:
            key = steps_for(site.labelled, settings.batch_size) if padded else site.labelled
            alike.setdefault(key, []).append(name)
    cohorts = []
    for names in alike.values():
        # A power of two, so that workers share them evenly.
        count = 2 ** max(0, math.ceil(math.log2(len(names) / MOST_SITES)))
        cohorts += [
            names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)
        ]
    return cohorts


def cohort_outputs(contexts: Sequence[TaskContext], weights: Tensors) -> tuple[Tensor, ...]:
    """Return each site's `TaskContext.outputs`."""
    rows = [context.site.rows for context in contexts]
    joined = torch.cat([block for own in rows for block in own.split(MOST_ROWS)])
    return torch.split(infer(contexts[0].network(weights), joined), [*map(len, rows)])


def train_cohort(
    contexts: Sequence[TaskContext],
    weights: Tensors,
    loss: Losses,
    targets: Sequence[Tensor] | None = None,
) -> list[dict[str, Any]]:
    """Return the fields of each site's `Update`, of which ``change`` is the sum over all.

    ``targets`` stand in for the sites' memberships, though those say which rows train.
    """
    config, first, rows, chosen = contexts[0].config, contexts[0].site, [], []
    for place, site in enumerate(context.site for context in contexts):
        memberships = site.memberships
        labelled = torch.from_numpy(np.flatnonzero(memberships.numpy().any(1)))
        rng = None if isinstance(site.rows, Tensor) else site.rng("transform")
        rows.append(take(site.rows, labelled, rng))
        chosen.append((targets[place] if targets else memberships).index_select(0, labelled))
    kind = MlpCohort if _is_plain_mlp(config) else AnyCohort
    cohort = kind(contexts[0].network(weights), rows)
    size, epochs = config.trainer.batch_size, epochs_of(first.round, config.trainer.epochs)
    passes = [
        batches(np.arange(len(own)), size, epochs, context.site.rng())
        for context, own in zip(contexts, rows, strict=True)
    ]
    optimizer = optimizer_for(cohort, config, first.round, stacked=True)
    with seeded(first.rng("dropout"), config.device):
        means = descend(cohort.losses(passes, chosen, loss), optimizer).tolist()
    summed = cohort.summed_change()
    change = {name: summed[name] for name in weights}
    return [
        {"rows": len(own), "loss": mean * len(own), "change": change}
        for own, mean in zip(rows, means, strict=True)
    ]
