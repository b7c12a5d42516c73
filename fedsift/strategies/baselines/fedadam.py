"""FedAdam (Reddi et al., ICLR 2021), by Flower's own strategy."""

from functools import cached_property
from typing import cast

from flwr.serverapp import strategy as flower

from fedsift.config.strategies import FedAdamSettings
from fedsift.strategies.baselines.flower import ServerOptimiser


class FedAdam(ServerOptimiser):
    """Adam on the server, with the sites' mean change in place of a gradient."""

    memory = ("flower.m_t", "flower.v_t")

    @cached_property
    def flower(self) -> flower.FedAdam:
        settings = cast(FedAdamSettings, self.config.strategy)
        return flower.FedAdam(
            eta=settings.server_rate, beta_1=settings.server_momentum, tau=settings.adaptivity
        )
