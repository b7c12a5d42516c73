"""FedProx (Li et al., MLSys 2020). Flower's strategy sends μ, and leaves the term to the sites."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from flwr.serverapp import strategy as flower

from fedsift.config.strategies import FedProxSettings
from fedsift.messages.records import Request
from fedsift.methods.losses import squared_distance
from fedsift.models.network import State
from fedsift.strategies.baselines.flower import announce
from fedsift.strategies.fedavg import FedAvg, FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Loss


class FedProxRole(FedAvgRole):
    def loss_for(self, site: Site) -> Loss:
        mu = self.request.options["proximal-mu"]
        return lambda network, batch: (
            site.trainer.loss(network, batch) + mu / 2 * squared_distance(network, self.weights)
        )


class FedProx(FedAvg):
    """FedAvg, with each site held near the shared network."""

    role = FedProxRole

    def train_request(self, round: int, weights: State) -> Request:
        mu = cast(FedProxSettings, self.config.strategy).proximal
        options = announce(flower.FedProx(proximal_mu=mu), round, {})
        plain = super().train_request(round, weights)
        return replace(plain, options=plain.options | dict(options))
