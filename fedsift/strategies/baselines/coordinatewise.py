"""The coordinate-wise median and trimmed mean (Yin et al., ICML 2018), by Flower's strategies."""

from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg

from fedsift.core.tensors import Tensors
from fedsift.strategies.aggregator import Aggregator, Changes
from fedsift.strategies.from_flower import aggregate


class Median(Aggregator):
    """Take each weight's median over the sites."""

    def combined(self, round: int, changes: Changes, rows: dict[str, int]) -> Tensors:
        return aggregate(FedMedian(), round, changes.values())


class TrimmedMean(Aggregator):
    """Average each weight over the sites, without its largest and smallest values."""

    def combined(self, round: int, changes: Changes, rows: dict[str, int]) -> Tensors:
        beta = self.config.strategy.faulty
        return aggregate(FedTrimmedAvg(beta=beta), round, changes.values())
