"""FedAvgM (Hsu, Qi and Brown, 2019), by Flower's own strategy."""

from functools import cached_property
from typing import cast

from flwr.serverapp import strategy as flower

from fedsift.config.strategies import FedAvgMSettings
from fedsift.strategies.baselines.flower import ServerOptimiser


class FedAvgM(ServerOptimiser):
    """FedAvg with momentum on the server."""

    memory = ("flower.momentum_vector",)

    @cached_property
    def flower(self) -> flower.FedAvgM:
        settings = cast(FedAvgMSettings, self.config.strategy)
        return flower.FedAvgM(
            server_learning_rate=settings.server_rate, server_momentum=settings.server_momentum
        )
