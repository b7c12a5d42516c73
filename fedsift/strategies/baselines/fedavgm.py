"""FedAvgM (Hsu, Qi and Brown, 2019): v ← βv + (w − mean), w ← w − ηv. The step is Flower's."""

from flwr.serverapp import strategy as flower

from fedsift.config.strategies import FedAvgMSettings
from fedsift.strategies.from_flower import S, ServerOptimizer


class FedAvgM(ServerOptimizer[S]):
    """FedAvg with momentum on the server."""

    settings: FedAvgMSettings

    def optimizer(self) -> flower.FedAvgM:
        rate, momentum = self.settings.server_rate, self.settings.server_momentum
        return flower.FedAvgM(server_learning_rate=rate, server_momentum=momentum)
