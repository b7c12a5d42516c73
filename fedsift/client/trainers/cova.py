"""FedCova's own trainer."""

from torch import Tensor, nn

from fedsift.client.trainers.base import Trainer
from fedsift.config.schema import Config
from fedsift.messages.records import Request
from fedsift.methods.coding_rate import CodingRateLoss


class Cova(Trainer):
    """The covariance loss: each class into few directions, and the classes apart."""

    head = "covariance"
    strategy = "fedcova"

    def __init__(self, config: Config, request: Request) -> None:
        super().__init__(config, request)
        anchors = request.arrays["anchors"].to(self.device)
        self._loss = CodingRateLoss(anchors, request.options["tolerance"])

    def loss(self, network: nn.Module, rows: Tensor, memberships: Tensor) -> Tensor:
        return self._loss(network(rows), memberships)
