"""FedAvg (McMahan et al., AISTATS 2017): sites train, and the server averages by row count."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedsift.messages.records import Answer, Reply, Request, shapes_of, to_arrays, to_state
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.models.network import State, part, under
from fedsift.strategies.base import Role, Strategy, training_metrics

if TYPE_CHECKING:
    from fedsift.client.site import Site


class FedAvgRole(Role):
    def train(self, site: Site) -> Answer:
        trained, figures = site.train(self.weights)
        change = weighted_change(self.weights, trained, figures["rows"])
        return Answer(under("network", change), figures)


class FedAvg(Strategy):
    """Average the sites' networks, weighted by their rows."""

    role = FedAvgRole
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mlp": {"trainer.learning-rate": 0.3, "trainer.batch-size": 256},
        "cnn": {"trainer.epochs": 2},
    }

    def train_request(self, round: int, weights: State) -> Request:
        arrays = under("network", weights)
        return Request("train", round, arrays, expects=shapes_of(arrays))

    def absorb(self, reply: Reply) -> None:
        """Take in whatever a round's reply holds beside the network. Here there is nothing."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.sent = to_state(arrays)
        request = self.train_request(server_round, self.sent)
        return self.courier.ask(request, self.participants(server_round))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        reply = self.courier.collect(replies)
        metrics = training_metrics(reply)
        rows = sum(figures["rows"] for figures in reply.figures.values())
        if not rows:
            return None, metrics
        self.absorb(reply)
        return to_arrays(apply_mean_change(self.sent, part("network", reply.sums), rows)), metrics
