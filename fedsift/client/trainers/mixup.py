"""mixup (Zhang et al., ICLR 2018)."""

from typing import cast

from torch import Tensor

from fedsift.client.trainers.base import Batch, Trainer
from fedsift.config.trainers import MixupSettings
from fedsift.methods.losses import mixup_loss
from fedsift.models.network import Network


class Mixup(Trainer):
    """Train on blends of two rows and of their labels."""

    def loss(self, network: Network, batch: Batch) -> Tensor:
        alpha = cast(MixupSettings, self.config.trainer).mixup
        return mixup_loss(network, batch.rows, batch.targets, alpha, batch.rng)
