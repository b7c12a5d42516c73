"""FedAvgM (Hsu, Qi and Brown, 2019): v ← βv + (w − mean), w ← w − ηv. The step is Flower's."""

from typing import TypeVar

from flwr.serverapp import strategy as flower
from typing_extensions import override

from fedsift.config.strategies import FedAvgMSettings
from fedsift.strategies.from_flower import OptimizerState, ServerOptimizer

S = TypeVar("S", bound=OptimizerState)  # sift extends this strategy, with a larger state


class FedAvgM(ServerOptimizer[S]):
    """FedAvg with momentum on the server."""

    settings: FedAvgMSettings

    @override
    def optimizer(self) -> flower.FedAvgM:
        return flower.FedAvgM(
            server_learning_rate=self.settings.server_rate,
            server_momentum=self.settings.server_momentum,
        )
