"""A node: a process that hosts sites, with their data and one network resident."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsift.client.site import Site
from fedsift.client.trainers.base import Trainer
from fedsift.config.schema import Config
from fedsift.data.evidence import class_counts, is_informative
from fedsift.data.site_data import SiteData
from fedsift.messages.courier import CENSUS
from fedsift.messages.records import Figures, Order, Reply, Request, check_figures, check_sums
from fedsift.methods.exact_sum import ExactSum
from fedsift.models.card import ModelCard
from fedsift.models.device import repeatable
from fedsift.models.network import Network, State, state_of
from fedsift.registry import STRATEGIES, TRAINERS
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.choice import trainer_for

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self, config: Config, card: ModelCard, sites: Mapping[str, SiteData], out: Path
    ) -> None:
        self.config = config
        self.card = card
        self._sites = sites
        self.trainers = {name: trainer_for(config, data.training()) for name, data in sites.items()}
        self.resident: dict[str, dict[str, tuple[object, Any]]] = {}  # see `Site.resident`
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
            return Reply({}, {name: self._census(name) for name in self._sites}, {})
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
                site.save()
            except Exception as error:
                log.debug("Site %s failed at %s", name, request.task, exc_info=True)
                failures[name] = f"{type(error).__name__}: {error}"
                continue
            if len(order.sites) == 1:  # floats are half the size of a partial sum
                return Reply(sums, {name: answer.figures}, {})
            total.add(sums)
            figures[name] = answer.figures
        return Reply(total.partial, figures, failures)

    def _census(self, name: str) -> Figures:
        data = self._sites[name].training()
        return {
            "rows": len(data.rows),
            "labelled": int(is_informative(data.training_evidence()).sum()),
            "counts": class_counts(data.evidence).tolist(),
            "trainer": self.trainers[name],
            "boundary": data.graph.slots.shape[1] if data.graph else 0,
        }


@dataclass
class Visit:
    """What a node's sites share while they serve one request."""

    node: Node
    request: Request
    _trainers: dict[str, Trainer] = field(default_factory=dict)

    def trainer(self, site: str) -> Trainer:
        if (name := self.node.trainers[site]) not in self._trainers:
            self._trainers[name] = TRAINERS[name](self.node.config, self.request)
        return self._trainers[name]
