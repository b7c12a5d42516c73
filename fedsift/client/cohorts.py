"""Cohorts: small simulated sites that one node trains together, as `models.cohort` describes.

The server forms them from the round's sites alone, so the number of workers changes nothing.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedsift.client.context import TaskContext
from fedsift.config.schema import Config
from fedsift.core.lazy_rows import take
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.models.cohort import Cohort
from fedsift.models.loop import batches, descend, epochs_of, steps_for
from fedsift.models.optimizers import optimizer_for

LEAST_SITES = 32  # in a round; fewer gain little, and so keep the bits of their deployment
MOST_SITES = 32  # in a cohort
MOST_ROWS = 256  # at a site, as a cohort's work grows with their square
MOST_VALUES = 2**20  # of a site's inputs and hidden units, as a cohort holds all at once


def form_cohorts(config: Config, sites: Mapping[str, SiteStats], width: int) -> list[list[str]]:
    """Group the round's ``sites`` that can train together. ``width`` counts a row's values."""
    settings = config.trainer
    plain = settings.optimizer == "sgd" and settings.augment == "none" and not config.model.twin
    plain &= not settings.max_gradient
    if len(sites) < LEAST_SITES or config.model.name != "mlp" or not plain:
        return []
    most_rows = min(MOST_ROWS, MOST_VALUES // width)
    alike: dict[int, list[str]] = {}
    for name, site in sorted(sites.items(), key=lambda item: (item[1].labelled, item[0])):
        small = site.labelled >= 2 and site.rows <= most_rows
        if small and site.trainer == "ce" and not site.stopping:
            alike.setdefault(steps_for(site.labelled, settings.batch_size), []).append(name)
    cohorts = []
    for names in alike.values():
        # A power of two, so that workers share them evenly.
        count = 2 ** max(0, math.ceil(math.log2(len(names) / MOST_SITES)))
        cohorts += [
            names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)
        ]
    return cohorts


def train_cohort(
    contexts: Sequence[TaskContext], weights: Tensors
) -> tuple[Tensors, list[tuple[int, float]]]:
    """Return the sum of the sites' terms of the average, and each one's rows and summed loss."""
    config, round, rows, targets = contexts[0].config, contexts[0].site.round, [], []
    for context in contexts:
        memberships = context.site.memberships
        labelled = memberships.any(1).nonzero().flatten()
        rows.append(take(context.site.rows, labelled, context.site.rng("transform")))
        targets.append(memberships.index_select(0, labelled))
    cohort = Cohort(contexts[0].network(weights), rows, targets)
    size, epochs = config.trainer.batch_size, epochs_of(round, config.trainer.epochs)
    passes = [
        batches(np.arange(len(own)), size, epochs, context.site.rng())
        for context, own in zip(contexts, rows, strict=True)
    ]
    losses = descend(cohort.losses(passes), optimizer_for(cohort, config, round)).tolist()
    trained = [(len(own), loss * len(own)) for own, loss in zip(rows, losses, strict=True)]
    return cohort.summed_change(), trained
