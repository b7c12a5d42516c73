"""CLEX, for images with wrong labels. The maths is in `methods.clex`."""

from typing import Any

import torch
from torch import Tensor

from fedsift.client.trainers.losses import SoftLabelTrainer
from fedsift.config.schema import Config
from fedsift.config.trainers import ClexSettings
from fedsift.core.errors import InputError
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import Batch
from fedsift.methods.clex import (
    consistency_loss,
    draw_complementary_classes,
    exchange_logits,
    suppression_loss,
)
from fedsift.methods.losses import cross_entropy
from fedsift.models.networks.network import Network

_NORM = 3


class Clex(SoftLabelTrainer):
    """For images with wrong labels: push other classes down, alike in an image and its mirror."""

    settings: ClexSettings

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        if not info.images:
            raise InputError("The trainer clex needs images, but the data is a table.")
        pretrained = config.model.pretrained
        return {
            "model.name": "resnet18" if pretrained else "cnn",
            "model.pooled": True,
            **({} if config.strategy.name == "fedsgd" else {"rounds": 24}),
            "trainer.optimizer": "adam",
            "trainer.learning-rate": 1e-3 if pretrained else 4e-3,
            "trainer.batch-size": 32,
            "trainer.epochs": 1,
            "trainer.augment": "erase" if pretrained else "none",
        }

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if not config.model.pooled:
            raise InputError("The trainer clex needs model.pooled=true.")

    def loss(self, network: Network, batch: Batch) -> Tensor:
        assert network.pooled
        settings, targets = self.settings, batch.targets
        both = network.maps(torch.cat([batch.rows, batch.rows.flip(3)]))
        logits, maps = network.pooled(both)
        allowed = targets > 0
        others = (~allowed).sum(1, keepdim=True)
        swapped = draw_complementary_classes(
            allowed, (settings.exchange * others).floor(), batch.rng
        )
        # With two classes there is one other, and it is not spared.
        suppressed = draw_complementary_classes(
            allowed, (others - settings.spared).clamp(min=1), batch.rng
        )
        views, p = logits.chunk(2), (settings.p or _NORM) if settings.normalise else None
        loss = settings.consistency * consistency_loss(maps, network.pooled.classifier.weight)
        for view, mixed in zip(views, exchange_logits(views[0], views[1], swapped), strict=True):
            loss = loss + settings.cross_entropy * cross_entropy(view, targets)
            loss = loss + settings.suppression * suppression_loss(mixed, suppressed, p)
        if network.architecture.head == "covariance":
            loss = loss + self._head_loss(network.from_maps(both), targets.repeat(2, 1))
        return loss
