"""The two halves of a strategy: `Strategy` runs on the server, and `Role` at every site."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from torch import Tensor

from fedsift.config.schema import Config, Head, StrategySettings
from fedsift.errors import RunError
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Reply, Request
from fedsift.models.card import ModelCard
from fedsift.models.network import State, part, under
from fedsift.seeds import generator

if TYPE_CHECKING:
    from fedsift.client.site import Site


class Role:
    """What sites do for one request. A request's task names a method that takes a site."""

    tasks: ClassVar[tuple[str, ...]] = ("train", "audit")
    has_priors: ClassVar[bool] = True  # whether `scores` favours the common classes

    def __init__(self, config: Config, request: Request) -> None:
        self.config = config
        self.request = request
        self.weights = part("network", request.arrays)

    def train(self, site: Site) -> Answer:
        raise NotImplementedError

    def scores(self, site: Site) -> Tensor:
        """Return the n × C class scores by which the site's labels are judged."""
        return site.outputs(self.weights)

    def audit(self, site: Site) -> Answer:
        options = self.request.options
        counts, proven = options.get("counts"), options.get("proven", True)
        return Answer(figures=site.audit(self.scores(site), counts, self.has_priors, proven))


class Strategy(FlowerStrategy):
    """A Flower strategy that addresses sites, through a `Courier`, rather than nodes.

    A subclass supplies ``configure_train`` and ``aggregate_train``. The arrays that pass
    through them are the network's state.
    """

    Settings: ClassVar[type[StrategySettings]] = StrategySettings
    role: ClassVar[type[Role]]
    head: ClassVar[Head] = "linear"
    trainer: ClassVar[str] = "ce"  # what trainer.name=auto means
    defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # by model: keys whose defaults differ

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        self.config = config
        self.card = card
        self.courier = courier

    def participants(self, round: int) -> list[str]:
        """Draw the sites that train in a round, from those that have something to learn from."""
        able = sorted(name for name, member in self.courier.members.items() if member.labelled)
        count = max(1, int(self.config.sites.fraction * len(able) + 0.5))
        order = generator(self.config.seed, "participants", round=round).permutation(len(able))
        return [able[index] for index in sorted(order[:count])]

    def class_counts(self) -> list[int]:
        """Return how many rows of the whole federation are given each class."""
        counts = (member.counts for member in self.courier.members.values())
        return [sum(column) for column in zip(*counts, strict=True)]

    def model(self, weights: State) -> State | None:
        """Return the state of the `Model` that predicts, or None if sites share no model."""
        return under("network", weights)

    def audit_request(self, weights: State) -> Request:
        """Return the request that has sites audit their labels, after the last round."""
        options = {"counts": self.class_counts()}
        return Request("audit", self.config.rounds, under("network", weights), options)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %s", self.config.strategy)


def training_metrics(reply: Reply) -> MetricRecord:
    """Return how many sites and rows trained in a round, and their mean loss."""
    rows = sum(figures["rows"] for figures in reply.figures.values())
    metrics = MetricRecord({"sites": len(reply.figures), "rows": rows})
    if rows:
        metrics["loss"] = sum(f["loss"] * f["rows"] for f in reply.figures.values()) / rows
    return metrics


def require_answers(reply: Reply, purpose: str) -> Reply:
    """Stop the run if no site answered an exchange that it cannot do without."""
    if not reply.figures:
        site, reason = next(iter(reply.failures.items()))
        raise RunError(f"No site could {purpose}. {site}: {reason}")
    return reply
