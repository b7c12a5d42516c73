"""FedAdam (Reddi et al., ICLR 2021): w ← w + η m / (√v + τ). The step is Flower's."""

from flwr.serverapp import strategy as flower

from fedsift.config.strategies import FedAdamSettings
from fedsift.strategies.from_flower import OptimizerState, ServerOptimizer


class FedAdam(ServerOptimizer[OptimizerState]):
    """Adam on the server, with the sites' mean change in place of a gradient."""

    settings: FedAdamSettings

    def optimizer(self) -> flower.FedAdam:
        own = self.settings
        return flower.FedAdam(eta=own.server_rate, beta_1=own.server_momentum, tau=own.adaptivity)
