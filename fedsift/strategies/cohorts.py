"""Cohorts: small simulated sites that one node trains together, as `models.cohort` describes.

The server forms them from the round's sites alone, so the number of workers changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedsift.config.schema import Config
from fedsift.data.traits import Member
from fedsift.messages.records import Figures
from fedsift.models.cohort import Cohort
from fedsift.models.loop import batches, descend, steps_for
from fedsift.models.network import State, under
from fedsift.models.optimizers import optimizer_for

if TYPE_CHECKING:
    from fedsift.client.site import Site

LEAST_SITES = 32  # in a round; fewer gain little, and so keep the bits of their deployment
MOST_SITES = 32  # in a cohort
MOST_ROWS = 256  # at a site, as a cohort's work grows with their square
MOST_VALUES = 2**20  # of a site's inputs and hidden units, as a cohort holds all at once


def form_cohorts(config: Config, members: Mapping[str, Member], width: int) -> list[list[str]]:
    """Group the round's ``members`` that can train together. ``width`` counts a row's values."""
    settings = config.trainer
    plain = settings.optimizer == "sgd" and settings.augment == "none" and not config.model.twin
    if len(members) < LEAST_SITES or config.model.name != "mlp" or not plain:
        return []
    most_rows = min(MOST_ROWS, MOST_VALUES // width)
    alike: dict[int, list[str]] = {}
    for name, member in sorted(members.items(), key=lambda item: (item[1].labelled, item[0])):
        small = member.labelled >= 2 and member.rows <= most_rows
        if small and member.trainer == "ce" and not member.stopping:
            alike.setdefault(steps_for(member.labelled, settings.batch_size), []).append(name)
    cohorts = []
    for names in alike.values():
        # A power of two, so that workers share them evenly.
        count = 2 ** max(0, math.ceil(math.log2(len(names) / MOST_SITES)))
        cohorts += [
            names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)
        ]
    return cohorts


def train_cohort(sites: Sequence[Site], weights: State) -> tuple[State, list[Figures]]:
    """Return the sum of the sites' terms of the average, and each one's rows and loss."""
    trainer, rows, targets = sites[0].trainer, [], []
    for site in sites:
        memberships = site.memberships
        labelled = memberships.any(1).nonzero().flatten()
        rows.append(site.rows.index_select(0, labelled))
        targets.append(memberships.index_select(0, labelled))
    cohort = Cohort(sites[0].network(weights), rows, targets)
    size = trainer.config.trainer.batch_size
    passes = [
        batches(np.arange(len(own)), size, trainer.epochs, site.rng())
        for site, own in zip(sites, rows, strict=True)
    ]
    optimizer = optimizer_for(cohort, trainer.config, trainer.request.round)
    losses = descend(cohort.losses(passes), optimizer).tolist()
    figures = [{"rows": len(own), "loss": loss} for own, loss in zip(rows, losses, strict=True)]
    return under("network", cohort.summed_change()), figures
