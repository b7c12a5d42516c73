"""A node: a process that hosts sites, with their data and one network resident."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fedsift.client.site import Site
from fedsift.client.trainers.base import Trainer
from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.data.site_data import SiteData
from fedsift.errors import StoreError
from fedsift.messages.checks import Unsound, check_figures, check_sums
from fedsift.messages.link import ROLL_CALL
from fedsift.messages.records import Figures, Order, Reply, Request
from fedsift.methods.exact_sum import ExactSum
from fedsift.models.card import ModelCard
from fedsift.models.device import repeatable
from fedsift.models.network import Network, State, state_of
from fedsift.store.site_folder import SiteFolder
from fedsift.strategies.choice import strategy_for, trainer_for
from fedsift.strategies.cohorts import train_cohort

log = logging.getLogger(__name__)


class Node:
    """``explain`` says what the server is told of a site's failure."""

    def __init__(
        self,
        config: Config,
        card: ModelCard,
        sites: Mapping[str, SiteData],
        folder_of: Callable[[str], SiteFolder],
        explain: Callable[[Exception], str] = lambda error: f"{type(error).__name__}: {error}",
    ) -> None:
        self.config = config
        self.card = card
        self._sites = sites
        self.trainers = {name: trainer_for(config, data) for name, data in sites.items()}
        self.resident: dict[str, dict[str, tuple[object, Any]]] = {}  # see `Site.resident`
        self._folder_of = folder_of
        self._explain = explain
        self._network = Network(card.architecture, config.seed).placed(
            config.device, config.precision
        )
        self.initial_weights = state_of(self._network)

    def network_with(self, weights: State) -> Network:
        """Return the resident network, holding these weights until the next call."""
        self._network.load_state_dict(weights)
        return self._network

    @repeatable()
    def serve(self, order: Order) -> Reply:
        """Have each site do the task, and sum the answers. One site's failure spares the rest."""
        request = order.request
        if request.task == ROLL_CALL:
            return Reply({}, {name: {} for name in self._sites}, {})
        role = strategy_for(self.config).role(self.config, request)
        if request.task not in role.tasks:
            raise ValueError(f"{self.config.strategy.name} has no task {request.task!r}")
        visit, total, failures, saved = Visit(self, request), ExactSum(), {}, []

        def open_site(name: str) -> Site:
            return Site(self._sites[name], self._folder_of(name), visit, order.sites[name])

        figures: dict[str, Figures] = {}
        for cohort in order.cohorts:
            # If it fails, its sites train one by one, which shows whose failure it is.
            with suppress(ArithmeticError, RuntimeError, Unsound):
                sums, told = train_cohort([open_site(name) for name in cohort], role.weights)
                check_sums(sums, request.expects, order.largest)
                total.add(sums)
                figures |= zip(cohort, told, strict=True)
        for name in [name for name in order.sites if name not in figures]:
            site = open_site(name)
            try:
                answer = getattr(role, request.task)(site)
                sums = {key: tensor.float() for key, tensor in answer.sums.items()}
                check_sums(sums, request.expects, order.largest)
                check_figures(answer.figures, request.tells, *site.whole.evidence.shape)
                saved += [name] * site.save(order.exchange)
            except StoreError as error:
                return Reply({}, {}, {name: str(error)}, disk_failed=True)
            except Exception as error:
                log.debug("Site %s failed at %s", name, request.task, exc_info=True)
                failures[name] = self._explain(error)
                continue
            figures[name] = answer.figures
            if len(order.sites) == 1:  # floats are half the size of a partial sum
                return Reply(sums, figures, {}, saved=saved)
            total.add(sums)
        return Reply(total.partial, figures, failures, saved=saved)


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
