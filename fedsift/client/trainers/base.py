"""The one training loop. A trainer supplies the loss."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.config.schema import Config, Head, TrainerSettings
from fedsift.messages.records import Request
from fedsift.methods.augment import crop, flip

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


class Trainer(ABC):
    """Made once for a request, and used for each site that a node serves."""

    Settings: ClassVar[type[TrainerSettings]] = TrainerSettings
    head: ClassVar[Head] = "linear"  # it runs with every strategy that has the same
    strategy: ClassVar[str] = "fedavg"  # the one that it gets when named alone

    def __init__(self, config: Config, request: Request) -> None:
        self.settings = config.trainer
        self.device = config.device
        self.learning_rate = config.trainer.learning_rate
        if config.trainer.schedule == "cosine":
            self.learning_rate *= (1 + math.cos(math.pi * (request.round - 1) / config.rounds)) / 2

    @abstractmethod
    def loss(self, network: nn.Module, rows: Tensor, memberships: Tensor) -> Tensor:
        """Return a batch's loss. Each row of ``memberships`` (m × C) sums to 1."""

    def fit(
        self, network: nn.Module, rows: Tensor, memberships: Tensor, rng: np.random.Generator
    ) -> dict[str, float]:
        """Train in place on the rows that have a label. Return their number and mean loss."""
        settings = self.settings
        labelled = memberships.any(1).nonzero().flatten().numpy()
        memberships = memberships.to(self.device)
        optimizer = self._optimizer(network)
        network.train()
        if len(labelled) == 1:  # one row has no statistics, so it uses the running ones
            for layer in network.modules():
                if isinstance(layer, _BATCH_NORMS):
                    layer.eval()
        # Batches of equal size leave no last batch of one row.
        batches = max(1, min(math.ceil(len(labelled) / settings.batch_size), len(labelled) // 2))
        losses = []
        for _ in range(settings.epochs):
            for batch in torch.from_numpy(rng.permutation(labelled)).tensor_split(batches):
                inputs = rows[batch].to(self.device)
                if settings.augment in ("crop", "crop-flip"):
                    inputs = crop(inputs, rng)
                if settings.augment in ("flip", "crop-flip"):
                    inputs = flip(inputs, rng)
                loss = self.loss(network, inputs, memberships[batch])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
        mean_loss = float(torch.stack(losses).mean())
        if not math.isfinite(mean_loss):
            raise FloatingPointError("training diverged; lower trainer.learning-rate")
        return {"rows": len(labelled), "loss": mean_loss}

    def _optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        rate, momentum, decay = (
            self.learning_rate,
            self.settings.momentum,
            self.settings.weight_decay,
        )
        if self.settings.optimizer == "adam":
            return torch.optim.Adam(
                network.parameters(), rate, (momentum, 0.999), weight_decay=decay
            )
        return torch.optim.SGD(network.parameters(), rate, momentum, weight_decay=decay)
