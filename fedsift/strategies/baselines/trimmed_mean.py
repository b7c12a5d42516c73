"""The coordinate-wise trimmed mean (Yin et al., ICML 2018), by Flower's own strategy."""

from typing import cast

from flwr.serverapp.strategy import FedTrimmedAvg

from fedsift.config.strategies import TrimmedMeanSettings
from fedsift.core.tensors import Tensors
from fedsift.strategies.aggregator import Aggregator, Changes
from fedsift.strategies.from_flower import aggregate


class TrimmedMean(Aggregator):
    """Average each weight over the sites, without its largest and smallest values."""

    def combined(self, round: int, changes: Changes, rows: dict[str, int]) -> Tensors:
        beta = cast(TrimmedMeanSettings, self.config.strategy).faulty
        return aggregate(FedTrimmedAvg(beta=beta), round, changes.values())
