"""FedAdam (Reddi et al., ICLR 2021): w ← w + η m / (√v + τ). The step is Flower's.

m and v are moving averages of the sites' mean change, and of its square.
"""

from flwr.serverapp import strategy as flower
from typing_extensions import override

from fedsift.config.strategies import FedAdamSettings
from fedsift.strategies.from_flower import OptimizerState, ServerOptimizer


class FedAdam(ServerOptimizer[OptimizerState]):
    """Adam on the server, with the sites' mean change in place of a gradient."""

    settings: FedAdamSettings

    @override
    def optimizer(self) -> flower.FedAdam:
        return flower.FedAdam(
            eta=self.settings.server_rate,
            beta_1=self.settings.server_momentum,
            tau=self.settings.adaptivity,
        )
