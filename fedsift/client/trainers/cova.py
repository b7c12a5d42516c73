"""FedCova's own trainer."""

from functools import cached_property

from torch import Tensor

from fedsift.client.trainers.base import Batch, Trainer
from fedsift.methods.coding_rate import CodingRateLoss
from fedsift.methods.triangles import unpacked
from fedsift.models.network import Network


class CovarianceTrainer(Trainer):
    """A trainer that can run with FedCova, whose requests bring the terms of its loss."""

    @cached_property
    def covariance_loss(self) -> CodingRateLoss:
        anchors = unpacked(self.request.arrays["anchors"]).to(self.device)
        return CodingRateLoss(anchors, self.request.options["tolerance"])

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Return the loss that suits the network's head, with the targets as soft labels."""
        outputs: Tensor = network(batch.rows)
        if network.architecture.head == "covariance":
            return self.covariance_loss(outputs, batch.targets)
        return -(batch.targets * outputs.log_softmax(1)).sum() / batch.targets.sum()


class Cova(CovarianceTrainer):
    """The covariance loss: each class into few directions, and the classes apart."""
