"""FedCova's own trainer, and the base of those that can run under any strategy."""

from functools import cached_property

from torch import Tensor

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.core.trainer import Batch, Trainer
from fedsift.models.network import Network


class SoftLabelTrainer(Trainer):
    """Trains on the strategy's own loss, with the targets as soft labels."""

    config: Config

    @cached_property
    def head(self) -> str:
        return STRATEGIES.line(self.config.strategy.name).head

    def loss(self, network: Network, batch: Batch) -> Tensor:
        return self._head_loss(network(batch.rows), batch.targets)


class Cova(SoftLabelTrainer):
    """The covariance loss: each class into few directions, and the classes apart."""
