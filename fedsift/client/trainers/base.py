"""The one training loop. A trainer supplies the loss, and may supply the labels."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.data.traits import Traits
from fedsift.messages.records import Request
from fedsift.methods.augment import AUGMENTATIONS
from fedsift.methods.neighbours import Array
from fedsift.models.network import Network, infer
from fedsift.models.optimizers import optimizer_for

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.strategies.base import Role

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


@dataclass
class Batch:
    site: Site
    indices: Tensor  # m, among the site's rows
    targets: Tensor  # m × C; a row's sum is its weight
    epoch: int  # from 0, and counted across rounds
    rng: np.random.Generator
    augment: str

    @cached_property
    def rows(self) -> Tensor:
        rows = self.site.rows[self.indices].to(self.targets.device)
        for name in self.augment.split("-"):
            rows = rows if name == "none" else AUGMENTATIONS[name](rows, self.rng)
        return rows


Loss = Callable[[Network, Batch], Tensor]


class Trainer(ABC):
    """Made once for a request, and used for each site of a node that has this trainer."""

    infers_labels: ClassVar[bool] = False  # whether `soft_labels` returns any
    overweighs: ClassVar[bool] = False  # whether a row's soft labels may add up to more than 1
    needs_labels: ClassVar[bool] = True  # whether a site without any sits out
    relays: ClassVar[tuple[str, ...]] = ()  # the stages in which it can honour crossing edges

    def __init__(self, config: Config, request: Request) -> None:
        self.config = config
        self.request = request
        self.device = config.device
        self.head = STRATEGIES.line(config.strategy.name).head

    @classmethod
    def defaults(cls, config: Config, traits: Traits) -> dict[str, Any]:
        """Return the keys whose defaults differ for this trainer, on such data."""
        return {}

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        """Raise `InputError` if it cannot run. ``traits`` covers the sites that use it."""
        return

    @abstractmethod
    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Return a batch's mean loss."""

    def soft_labels(self, site: Site, role: Role) -> Array | None:
        """Return n × C weights for the rows without a single label. Called before each round."""
        return None

    def outputs(self, network: Network, site: Site) -> Tensor:
        """Return the network's outputs for every row, on the CPU."""
        return infer(network, site.rows)

    def predict(self, site: Site, opinion: Callable[[], Array]) -> Array | None:
        """Improve on the model's n × C probabilities for the site's own rows, if it can.

        A row of zeros says that it has no evidence on that row.
        """
        return None

    def relay(self, site: Site, role: Role, inflow: Array | None) -> tuple[Array, bool]:
        """Take one step of a propagation across sites, which `strategies.relay` describes.

        Return the n × C values for the neighbours at other sites, and whether it has ended.
        """
        raise NotImplementedError

    def fit(
        self, network: Network, site: Site, rng: np.random.Generator, loss_of: Loss, step: bool
    ) -> dict[str, float]:
        """Train in place on the rows that have a label. Return their number and mean loss.

        Without ``step``, one pass leaves the gradient of that mean in the network instead.
        """
        settings, targets = self.config.trainer, site.memberships
        labelled = targets.any(1).nonzero().flatten().numpy()
        network.zero_grad()
        if not len(labelled):
            return {"rows": 0, "loss": 0.0}
        targets = targets.to(self.device)
        optimizer = optimizer_for(network, self.config, self.request.round) if step else None
        network.train()
        if len(labelled) == 1:  # one row has no statistics, so it uses the running ones
            for layer in network.modules():
                if isinstance(layer, _BATCH_NORMS):
                    layer.eval()
        # Batches of equal size leave no last batch of one row.
        batches = math.ceil(len(labelled) / (settings.batch_size or len(labelled)))
        batches = max(1, min(batches, len(labelled) // 2))
        first_epoch, augment = (
            (self.request.round - 1) * settings.epochs,
            settings.augment or "none",
        )
        losses = []
        for epoch in range(first_epoch, first_epoch + settings.epochs):
            for chosen in torch.from_numpy(rng.permutation(labelled)).tensor_split(batches):
                loss = loss_of(network, Batch(site, chosen, targets[chosen], epoch, rng, augment))
                if optimizer:
                    loss.backward()
                    optimizer.step()
                else:
                    (loss * len(chosen) / len(labelled)).backward()
                losses.append(loss.detach())
        mean_loss = float(torch.stack(losses).mean())
        if not math.isfinite(mean_loss):
            raise FloatingPointError("training diverged; lower trainer.learning-rate")
        return {"rows": len(labelled), "loss": mean_loss}
