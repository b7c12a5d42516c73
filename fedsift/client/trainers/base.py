"""A trainer supplies the training loop with a loss, and may supply the labels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.data.traits import Traits
from fedsift.messages.records import Request
from fedsift.methods.augment import AUGMENTATIONS
from fedsift.methods.neighbours import Array
from fedsift.models.loop import batches, descend, start_training, steps_for
from fedsift.models.network import Network, infer
from fedsift.models.optimizers import optimizer_for

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.strategies.base import Role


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
        held = self.site.placed_rows
        rows = held.index_select(0, self.indices.to(held.device)).to(self.targets.device)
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
        passes = config.trainer.epochs
        self.epochs = range((request.round - 1) * passes, request.round * passes)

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
        return infer(network, site.placed_rows)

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
        augment, steps = settings.augment or "none", steps_for(len(labelled), settings.batch_size)

        def losses() -> Iterator[Tensor]:
            for epoch, chosen in batches(labelled, settings.batch_size, self.epochs, rng):
                own = targets.index_select(0, chosen.to(self.device))
                loss = loss_of(network, Batch(site, chosen, own, epoch, rng, augment))
                yield loss if step else loss * (len(chosen) / len(labelled))

        start_training(network, len(labelled))
        mean = float(descend(losses(), optimizer))
        return {"rows": len(labelled), "loss": mean if step else mean * steps}
