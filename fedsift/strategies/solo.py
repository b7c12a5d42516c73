"""No federation: each site trains and audits alone. The line that the others have to beat."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.data.traits import Traits
from fedsift.errors import InputError
from fedsift.messages.records import Answer, Request, to_state
from fedsift.models.network import State, part, under
from fedsift.strategies.base import TRAINED, Role, Strategy, training_metrics

if TYPE_CHECKING:
    from fedsift.client.site import Site


class SoloRole(Role):
    def train(self, site: Site) -> Answer:
        site.infer_labels(self)
        trained, figures = site.train(part("latest", site.state) or self.weights_for(site))
        if not figures["rows"]:
            return Answer(figures=figures)
        if scored := site.stopping_figures(trained):  # it trains on, but keeps its best network
            site.remember(under("latest", {name: t.clone() for name, t in trained.items()}))
            if scored["stopping_right"] < site.state.get("best", 0):
                return Answer(figures=figures)
            site.remember({"best": torch.tensor(scored["stopping_right"])})
        site.remember(under("network", trained))
        return Answer(figures=figures)

    def scores(self, site: Site) -> Tensor:
        # A network that never trained has no opinion.
        return super().scores(site) * bool(part("network", site.state))

    def weights_for(self, site: Site) -> State:
        return part("network", site.state) or self.weights or site.initial_weights


class Solo(Strategy):
    """No exchange: every site trains a model of its own."""

    role = SoloRole

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        if config.sites.crossing == "honour":
            raise InputError("sites.crossing=honour needs exchanges, and solo makes none.")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        # Random weights follow from the seed, but sites may have no way to fetch pretrained ones.
        start = under("network", to_state(arrays)) if self.config.model.pretrained else {}
        return self.courier.ask(
            Request("train", server_round, start, tells=TRAINED), self.participants(server_round)
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return None, training_metrics(self.courier.collect(replies))

    def model(self, weights: State) -> None:
        return None

    def audit_request(self, weights: State) -> Request:
        return Request("audit", self.config.rounds)
