"""Symmetric cross-entropy (Wang et al., ICCV 2019)."""

from torch import Tensor

from fedsift.config.trainers import SceSettings
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import row_losses
from fedsift.models.network import Network

LOG_ZERO = -4  # the paper's A


class Sce(Trainer):
    """Cross-entropy, plus the same with label and prediction swapped, which is bounded."""

    settings: SceSettings

    def loss(self, network: Network, batch: Batch) -> Tensor:
        settings = self.settings
        forward = row_losses(network(batch.rows), batch.targets)
        reverse = -LOG_ZERO * (1 - (-forward).exp())  # −Σ p log y, where y is 0 or 1
        return (settings.cross_entropy * forward + settings.reverse * reverse).mean()
