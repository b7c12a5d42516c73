"""FedAvgM (Hsu, Qi and Brown, 2019), by Flower's own strategy."""

from functools import cached_property
from typing import cast

from flwr.serverapp import strategy as flower
from pydantic import Field

from fedsift.config.schema import StrategySettings
from fedsift.strategies.baselines.flower import ServerOptimiser


class FedAvgMSettings(StrategySettings):
    server_rate: float = Field(1.0, gt=0)
    """The server's step size."""
    server_momentum: float = Field(0.7, ge=0, lt=1)
    """How much of the last step the server keeps."""


class FedAvgM(ServerOptimiser):
    """FedAvg with momentum on the server."""

    Settings = FedAvgMSettings
    memory = ("flower.momentum_vector",)

    @cached_property
    def flower(self) -> flower.FedAvgM:
        settings = cast(FedAvgMSettings, self.config.strategy)
        return flower.FedAvgM(
            server_learning_rate=settings.server_rate, server_momentum=settings.server_momentum
        )
