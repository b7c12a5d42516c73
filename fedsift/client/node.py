"""A node: a process that hosts sites, with their data and one network resident."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from fedsift.client.site import Site
from fedsift.client.trainers.base import Trainer
from fedsift.config.schema import Config
from fedsift.data.evidence import NO_LABEL, is_informative, single_labels
from fedsift.data.site_data import SiteData
from fedsift.messages.courier import CENSUS
from fedsift.messages.records import Figures, Order, Reply, Request, check_figures, check_sums
from fedsift.methods.exact_sum import ExactSum
from fedsift.models.card import ModelCard
from fedsift.models.device import repeatable
from fedsift.models.network import Network, State, state_of
from fedsift.registry import STRATEGIES, TRAINERS
from fedsift.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, config: Config, card: ModelCard, sites: Mapping[str, SiteData], out: Path
    ) -> None:
        self.config = config
        self.card = card
        self._sites = sites
        self._folder = RunFolder(out, list(sites))
        self._network = Network(card.architecture, config.seed).to(config.device)
        self.initial_weights = state_of(self._network)

    def network_with(self, weights: State) -> Network:
        """Return the resident network, holding these weights until the next call."""
        self._network.load_state_dict(weights)
        return self._network

    def serve(self, order: Order) -> Reply:
        """Have each site do the task, and sum the answers. One site's failure spares the rest."""
        request = order.request
        if request.task == CENSUS:
            return Reply({}, {name: _census(data) for name, data in self._sites.items()}, {})
        role = STRATEGIES[self.config.strategy.name].role(self.config, request)
        if request.task not in role.tasks:
            raise ValueError(f"{self.config.strategy.name} has no task {request.task!r}")
        visit, total, figures, failures = Visit(self, request), ExactSum(), {}, {}
        for name in order.sites:
            site = Site(self._sites[name], self._folder.site(name), visit)
            try:
                with repeatable():
                    answer = getattr(role, request.task)(site)
                sums = {key: tensor.float() for key, tensor in answer.sums.items()}
                check_sums(sums, request.expects, order.largest)
                check_figures(answer.figures)
            except Exception as error:
                log.debug("Site %s failed at %s", name, request.task, exc_info=True)
                failures[name] = f"{type(error).__name__}: {error}"
                continue
            if len(order.sites) == 1:  # floats are half the size of a partial sum
                return Reply(sums, {name: answer.figures}, {})
            total.add(sums)
            figures[name] = answer.figures
        return Reply(total.partial, figures, failures)


@dataclass
class Visit:
    """What a node's sites share while they serve one request."""

    node: Node
    request: Request

    @cached_property
    def trainer(self) -> Trainer:
        return TRAINERS[self.node.config.trainer.name](self.node.config, self.request)


def _census(data: SiteData) -> Figures:
    labels = single_labels(data.evidence)
    counts = np.bincount(labels[labels != NO_LABEL], minlength=data.evidence.shape[1])
    labelled = int(is_informative(data.evidence).sum())
    return {"rows": len(labels), "labelled": labelled, "counts": counts.tolist()}
