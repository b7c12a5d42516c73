"""mixup (Zhang et al., ICLR 2018)."""

from torch import Tensor

from fedsift.config.trainers import MixupSettings
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import mixup_loss
from fedsift.models.network import Network


class Mixup(Trainer):
    """Train on blends of two rows and of their labels."""

    settings: MixupSettings

    def loss(self, network: Network, batch: Batch) -> Tensor:
        alpha = self.settings.mixup
        return mixup_loss(network, batch.rows, batch.targets, alpha, batch.rng)
