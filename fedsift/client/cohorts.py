"""Cohorts: small simulated sites that one node trains together, because that is faster.

The server calls `form_cohorts`, with the round's sites alone, so the number of workers changes
nothing. A node then calls `train_cohort`. `models.training.cohort` has the computation.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.config.schema import Config
from fedsift.core.lazy_rows import take
from fedsift.core.site import Site
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.models.device import seeded
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.backbones import SHALLOW
from fedsift.models.networks.network import infer
from fedsift.models.training.cohort import CohortLoss, VmapCohort
from fedsift.models.training.loop import (
    epochs_of_round,
    shuffled_batches,
    steps_per_epoch,
    take_steps,
)
from fedsift.models.training.mlp_cohort import MlpCohort
from fedsift.models.training.optimizers import optimizer_for

MIN_ROUND_SITES = 32  # fewer gain little, so they train alone and match a deployment bit for bit
_MAX_COHORT_SITES = 32
_MAX_SITE_ROWS = 256  # more keep a core busy by themselves
_MAX_SITE_VALUES = 2**20  # of a site's inputs and hidden units, as a cohort holds all at once
_MAX_WEIGHTS = 2**18  # with more, or with convolutions, copies take longer than they save


def form_cohorts(
    config: Config, network: Architecture, weights: Tensors, sites: Mapping[str, SiteStats]
) -> list[list[str]]:
    """Return the names of a round's sites that can train together, cohort by cohort.

    A site that is in no cohort trains alone.
    """
    if len(sites) < MIN_ROUND_SITES or not _can_train_in_cohorts(config, network, weights):
        return []
    max_rows = _max_site_rows(network)
    trainer = "cova" if network.head == "covariance" else "ce"
    # Where padding changes nothing, sites need only take equally many steps. Any other network may
    # mix its rows, so its sites need equally many of them.
    allows_padding = _is_plain_mlp(config) or network.name in ("piecewise", *SHALLOW)

    groups: dict[int, list[str]] = {}
    for name in sorted(sites, key=lambda name: (sites[name].labelled, name)):
        site = sites[name]
        if site.labelled < 2 or site.rows > max_rows or site.trainer != trainer or site.stopping:
            continue
        steps = steps_per_epoch(site.labelled, config.trainer.batch_size)
        groups.setdefault(steps if allows_padding else site.labelled, []).append(name)
    return [cohort for names in groups.values() for cohort in _split_evenly(names)]


def train_cohort(
    contexts: Sequence[TaskContext],
    weights: Tensors,
    loss: CohortLoss,
    targets: Sequence[Tensor] | None = None,
) -> list[dict[str, Any]]:
    """Train a cohort's sites on their labelled rows for one round.

    Args:
        contexts: One for each site.
        weights: The weights from which all sites start.
        loss: Gives the sites' mean losses on one batch each.
        targets: Each site's n × C targets, by default its memberships. Either way, the memberships
            say which rows train.

    Returns:
        The fields of each site's `Update`. In every one, ``change`` is the sum over all the sites.
    """
    config = contexts[0].config
    sites = [context.site for context in contexts]
    rows = []
    labelled_targets = []
    for index, site in enumerate(sites):
        memberships = site.memberships
        labelled = torch.from_numpy(np.flatnonzero(memberships.numpy().any(1)))
        site_targets = targets[index] if targets else memberships
        rows.append(_take_rows(site, labelled))
        labelled_targets.append(site_targets.index_select(0, labelled))

    cohort_class = MlpCohort if _is_plain_mlp(config) else VmapCohort
    cohort = cohort_class(contexts[0].network(weights), rows)
    epochs = epochs_of_round(sites[0].round, config.trainer.epochs)
    batches = [
        shuffled_batches(np.arange(len(site_rows)), config.trainer.batch_size, epochs, site.rng())
        for site, site_rows in zip(sites, rows, strict=True)
    ]
    optimizer = optimizer_for(cohort, config, sites[0].round, stacked=True)
    with seeded(sites[0].rng("dropout"), config.device):
        losses = cohort.losses(batches, labelled_targets, loss)
        mean_losses = take_steps(losses, optimizer).tolist()

    summed_change = cohort.summed_change()
    change = {name: summed_change[name] for name in weights}
    return [
        {"rows": len(site_rows), "loss": mean_loss * len(site_rows), "change": change}
        for site_rows, mean_loss in zip(rows, mean_losses, strict=True)
    ]


def cohort_outputs(contexts: Sequence[TaskContext], weights: Tensors) -> tuple[Tensor, ...]:
    """Return each site's `TaskContext.outputs`, from one pass over all their rows."""
    rows = [context.site.rows for context in contexts]
    # `split` turns lazy rows into tensors.
    all_rows = torch.cat([block for site_rows in rows for block in site_rows.split(_MAX_SITE_ROWS)])
    outputs = infer(contexts[0].network(weights), all_rows)
    return torch.split(outputs, [len(site_rows) for site_rows in rows])


def _can_train_in_cohorts(config: Config, network: Architecture, weights: Tensors) -> bool:
    """Say whether the run's network and training settings suit cohorts."""
    if config.trainer.augment != "none" or config.trainer.optimizer == "muon" or network.twin:
        return False
    if _is_plain_mlp(config):
        return True
    shapes = [*(tensor.shape for tensor in weights.values()), *(network.fixed or {}).values()]
    has_convolutions = any(len(shape) > 2 for shape in shapes)
    return not has_convolutions and sum(math.prod(shape) for shape in shapes) <= _MAX_WEIGHTS


def _is_plain_mlp(config: Config) -> bool:
    """Say whether `MlpCohort` applies: to the MLP, under SGD without clipping."""
    settings = config.trainer
    return config.model.name == "mlp" and settings.optimizer == "sgd" and not settings.max_gradient


def _max_site_rows(network: Architecture) -> int:
    """Return the most rows that a site in a cohort may have."""
    values_per_row = math.prod(network.shape) + network.hidden
    if network.head == "covariance":
        values_per_row += network.classes * network.dim
    return min(_MAX_SITE_ROWS, _MAX_SITE_VALUES // values_per_row)


def _split_evenly(names: list[str]) -> list[list[str]]:
    """Split sites into cohorts. Their number is a power of two, so workers share them evenly."""
    count = 2 ** max(0, math.ceil(math.log2(len(names) / _MAX_COHORT_SITES)))
    bounds = [len(names) * index // count for index in range(count + 1)]
    return [names[start:end] for start, end in pairwise(bounds)]


def _take_rows(site: Site, indices: Tensor) -> Tensor:
    """Return some of a site's rows. Lazy rows may have a random transform, so need a generator."""
    rng = None if isinstance(site.rows, Tensor) else site.rng("transform")
    return take(site.rows, indices, rng)
