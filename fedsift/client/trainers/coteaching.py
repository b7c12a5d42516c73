"""Co-teaching (Han et al., NeurIPS 2018). Both networks are averaged; the first one predicts."""

from typing import Any

from torch import Tensor

from fedsift.config.schema import Config
from fedsift.config.trainers import CoTeachingSettings
from fedsift.core.errors import InputError
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import cross_entropy, linear_ramp, small_loss_indices
from fedsift.models.networks.network import Network


class CoTeaching(Trainer):
    """Two networks, each of which learns from the rows that the other finds easiest."""

    settings: CoTeachingSettings

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        return {"model.twin": True}

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if not config.model.twin:
            raise InputError("The trainer coteaching needs model.twin=true.")

    def loss(self, network: Network, batch: Batch) -> Tensor:
        assert network.twin
        settings, targets = self.settings, batch.targets
        forget = self.config.noise.assumed_share(settings.forget_rate)
        forget *= linear_ramp(batch.site.round, settings.warm_up * self.config.rounds)
        first, second = network(batch.rows), network.twin(batch.rows)
        for_second, for_first = (
            small_loss_indices(each, targets, forget) for each in (first, second)
        )
        loss = cross_entropy(first[for_first], targets[for_first])
        return loss + cross_entropy(second[for_second], targets[for_second])
