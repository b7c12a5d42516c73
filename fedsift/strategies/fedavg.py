"""FedAvg (McMahan et al., AISTATS 2017): sites train, and the server averages by row count."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedsift.config.schema import Config
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Figures, Reply, Request, shapes_of, to_arrays, to_state
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.models.card import ModelCard
from fedsift.models.network import State, part, under
from fedsift.strategies.base import TRAINED, Role, Strategy, training_metrics
from fedsift.strategies.candidate_sets import set_totals
from fedsift.strategies.cohorts import form_cohorts
from fedsift.strategies.relay import relay
from fedsift.strategies.stopping import EarlyStopping

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Loss


class FedAvgRole(Role):
    def train(self, site: Site) -> Answer:
        site.infer_labels(self)
        return self.trained(site, site.stopping_figures(self.weights))

    def trained(self, site: Site, more_figures: Figures) -> Answer:
        update, figures = self.update(site)
        sums = under("network", update) | set_totals(site, self.config, self.request)
        return Answer(sums, figures | more_figures)

    def update(self, site: Site) -> tuple[State, Figures]:
        """Return the site's term of the average, and its rows and loss."""
        trained, figures = site.train(self.weights, self.loss_for(site))
        return weighted_change(self.weights, trained, figures["rows"]), figures

    def loss_for(self, site: Site) -> Loss:
        """Return what the site minimises in this round."""
        return site.trainer.loss


class FedAvg(Strategy):
    """Average the sites' networks, weighted by their rows."""

    role: ClassVar[type[FedAvgRole]] = FedAvgRole
    memory: ClassVar[tuple[str, ...]] = ("stopping", "labels_changed")
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mlp": {"trainer.learning-rate": 0.3, "trainer.batch-size": 256},
        "cnn": {"trainer.epochs": 2},
    }

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        # With only some sites in each round, their scores could not be compared.
        self.stopping = EarlyStopping(config.patience if config.sites.fraction == 1 else 0)
        self.labels_changed = True  # since they were last relayed

    def train_request(self, round: int, weights: State) -> Request:
        network = under("network", weights)
        options = {"rows": sum(member.rows for member in self.courier.members.values())}
        expects = shapes_of(network) | self.sets.expects
        arrays = network | self.sets.arrays
        return Request("train", round, arrays, options, expects, self.apart, TRAINED)

    def updated(self, round: int, summed: State, rows: int) -> State:
        """Return the next weights, from the sum of the sites' updates."""
        return apply_mean_change(self.sent, summed, rows)

    def kept(self, weights: State) -> State:
        return self.stopping.weights if self.stopping.outdone else weights

    def absorb(self, reply: Reply) -> None:
        """Take in whatever a round's reply holds beside the network. Here there is nothing."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.sent, classes = to_state(arrays), len(self.card.classes)
        if server_round == 1:
            self.sets.agree(self.config, self.courier, classes)
        if self.labels_changed:
            relay(self.courier, "labels", Request("relay", server_round), classes)
            self.labels_changed = False
        request = self.train_request(server_round, self.sent)
        sites = self.participants(server_round)
        return self.courier.ask(request, sites, cohorts=self.cohorts(sites))

    def cohorts(self, sites: list[str]) -> list[list[str]]:
        """A cohort stands in for `FedAvgRole.train` alone, and only its sum is known."""
        plain = self.role is FedAvgRole and not (self.apart or self.sets.expects)
        if not plain or self.courier.link.deployed:
            return []
        members = {name: self.courier.members[name] for name in sites}
        network = self.card.architecture
        return form_cohorts(self.config, members, math.prod(network.shape) + network.hidden)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        reply = self.courier.collect(replies)
        metrics = training_metrics(reply)
        rows = sum(figures["rows"] for figures in reply.figures.values())
        if not rows:
            return None, metrics
        self.absorb(reply)
        self.sets.absorb(reply)
        if server_round > 1:  # the first round's scores are those of the untrained network
            metrics.update(self.stopping.watch(self.sent, list(reply.figures.values())))
            self.finished = self.stopping.exhausted
        return to_arrays(self.updated(server_round, part("network", reply.sums), rows)), metrics
