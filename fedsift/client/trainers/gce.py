"""Generalised cross-entropy (Zhang and Sabuncu, NeurIPS 2018)."""

from torch import Tensor

from fedsift.config.trainers import GceSettings
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import row_losses
from fedsift.models.network import Network


class Gce(Trainer):
    """(1 − p^q) / q, so that a label which the model finds unlikely pulls little."""

    settings: GceSettings

    def loss(self, network: Network, batch: Batch) -> Tensor:
        q = self.settings.q
        return -(-q * row_losses(network(batch.rows), batch.targets)).expm1().mean() / q
