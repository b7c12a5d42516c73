"""The coordinate-wise median (Yin et al., ICML 2018), by Flower's own strategy."""

from flwr.serverapp.strategy import FedMedian

from fedsift.core.tensors import Tensors
from fedsift.strategies.aggregator import Aggregator, Changes
from fedsift.strategies.from_flower import aggregate


class Median(Aggregator):
    """Take each weight's median over the sites."""

    def combined(self, round: int, changes: Changes, rows: dict[str, int]) -> Tensors:
        return aggregate(FedMedian(), round, changes.values())
