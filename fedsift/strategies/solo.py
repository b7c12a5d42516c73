"""No federation: each site trains and audits alone. The line that the others have to beat."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from fedsift.messages.records import Answer, Request
from fedsift.models.network import State, part, under
from fedsift.strategies.base import Role, Strategy, training_metrics

if TYPE_CHECKING:
    from fedsift.client.site import Site


class SoloRole(Role):
    def train(self, site: Site) -> Answer:
        trained, figures = site.train(self._own_weights(site))
        site.remember(under("network", trained))
        return Answer(figures=figures)

    def scores(self, site: Site) -> Tensor:
        scores = site.outputs(self._own_weights(site))
        return scores if site.state else 0 * scores  # a network that never trained has no opinion

    def _own_weights(self, site: Site) -> State:
        return part("network", site.state) or site.initial_weights


class Solo(Strategy):
    """No exchange: every site trains a model of its own."""

    role = SoloRole

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.courier.ask(Request("train", server_round), self.participants(server_round))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return None, training_metrics(self.courier.collect(replies))

    def model(self, weights: State) -> None:
        return None

    def audit_request(self, weights: State) -> Request:
        return Request("audit", self.config.rounds)
