"""FedAdam (Reddi et al., ICLR 2021), by Flower's own strategy."""

from functools import cached_property
from typing import cast

from flwr.serverapp import strategy as flower
from pydantic import Field

from fedsift.config.schema import StrategySettings
from fedsift.strategies.baselines.flower import ServerOptimiser


class FedAdamSettings(StrategySettings):
    server_rate: float = Field(0.01, gt=0)
    """η, the server's step size."""
    server_momentum: float = Field(0.9, ge=0, lt=1)
    """β₁."""
    adaptivity: float = Field(1e-3, gt=0)
    """τ, which is added to the root of the second moment."""


class FedAdam(ServerOptimiser):
    """Adam on the server, with the sites' mean change in place of a gradient."""

    Settings = FedAdamSettings
    memory = ("flower.m_t", "flower.v_t")

    @cached_property
    def flower(self) -> flower.FedAdam:
        settings = cast(FedAdamSettings, self.config.strategy)
        return flower.FedAdam(
            eta=settings.server_rate, beta_1=settings.server_momentum, tau=settings.adaptivity
        )
