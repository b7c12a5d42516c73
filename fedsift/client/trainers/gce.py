"""Generalised cross-entropy (Zhang and Sabuncu, NeurIPS 2018)."""

from typing import cast

from torch import Tensor

from fedsift.client.trainers.base import Batch, Trainer
from fedsift.config.trainers import GceSettings
from fedsift.methods.losses import row_losses
from fedsift.models.network import Network


class Gce(Trainer):
    """(1 − p^q) / q, so that a label which the model finds unlikely pulls little."""

    def loss(self, network: Network, batch: Batch) -> Tensor:
        q = cast(GceSettings, self.config.trainer).q
        return -(-q * row_losses(network(batch.rows), batch.targets)).expm1().mean() / q
