"""The coordinate-wise median and trimmed mean (Yin et al., ICML 2018), by Flower's strategies."""

from flwr.serverapp.strategy import FedMedian, FedTrimmedAvg
from typing_extensions import override

from fedsift.core.tensors import Tensors
from fedsift.strategies.aggregator import Aggregator
from fedsift.strategies.from_flower import aggregate_with_flower


class Median(Aggregator):
    """Take each weight's median over the sites."""

    @override
    def combined(self, round: int, changes: dict[str, Tensors], rows: dict[str, int]) -> Tensors:
        return aggregate_with_flower(FedMedian(), round, changes.values())


class TrimmedMean(Aggregator):
    """Average each weight over the sites, without its largest and smallest values."""

    @override
    def combined(self, round: int, changes: dict[str, Tensors], rows: dict[str, int]) -> Tensors:
        trimmed_mean = FedTrimmedAvg(beta=self.config.strategy.faulty)
        return aggregate_with_flower(trimmed_mean, round, changes.values())
