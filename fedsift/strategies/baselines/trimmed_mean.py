"""The coordinate-wise trimmed mean (Yin et al., ICML 2018), by Flower's own strategy."""

from typing import cast

from flwr.serverapp.strategy import FedTrimmedAvg

from fedsift.config.strategies import TrimmedMeanSettings
from fedsift.models.network import State
from fedsift.strategies.aggregator import Aggregator
from fedsift.strategies.baselines.flower import aggregate


class TrimmedMean(Aggregator):
    """Average each weight over the sites, without its largest and smallest values."""

    def combined(self, round: int, changes: dict[str, State], rows: dict[str, int]) -> State:
        beta = cast(TrimmedMeanSettings, self.config.strategy).faulty
        return aggregate(FedTrimmedAvg(beta=beta), round, changes.values())
