"""A trainer supplies the training loop with a loss, and may supply the labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from fedsift.core.federation import Federation
from fedsift.core.lazy_rows import take
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.task import Task
from fedsift.core.tensors import Array, Tensors

HeadLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Batch:
    site: Site
    indices: Tensor  # m, among the site's rows
    targets: Tensor  # m × C; a row's sum is its weight
    epoch: int  # from 0, and counted across rounds
    rng: np.random.Generator
    _augment: Callable[[Tensor], Tensor]

    @cached_property
    def rows(self) -> Tensor:
        rows = take(self.site.rows_on(self.targets.device.type), self.indices, self.rng)
        return self._augment(rows.to(self.targets.device))


Loss = Callable[[Any, Batch], Tensor]
"""Takes the network, and returns the batch's mean loss."""


@dataclass(frozen=True)
class ModelOutputs:
    """What the shared model makes of a site's rows. Each call is a pass over them."""

    probabilities: Callable[[], Array]  # n × C
    embeddings: Callable[[], Tensor]  # n × d, of unit length


@dataclass(frozen=True)
class TrainerInputs:
    """What trainers get from the server. Each tensor's name starts with its trainer's."""

    rows: int | None = None  # at all sites together
    constants: Tensors = field(default_factory=dict)  # from `Trainer.init`
    totals: Tensors = field(default_factory=dict)  # the last round's sum of `Trainer.statistics`

    def after(self, statistics: Tensors) -> Self:
        return replace(self, totals={name: total.float() for name, total in statistics.items()})


class Trainer(ABC):
    """Made once for a request, and used for each site of a node that has this trainer.

    ``config`` is the run's `Config`. ``head_loss`` is the strategy's loss on a network's outputs
    and m × C soft labels.
    """

    infers_labels: ClassVar[bool] = False  # whether `soft_labels` returns any
    overweighs: ClassVar[bool] = False  # whether a row's soft labels may add up to more than 1
    needs_labels: ClassVar[bool] = True  # whether a site without any sits out
    crosses_sites: ClassVar[bool] = False  # whether it can honour edges between sites
    runs_under_fedcova: ClassVar[bool] = False  # for your own: whether `loss` uses `strategy_loss`
    tasks: ClassVar[tuple[Task[Any, Any], ...]] = ()  # those of its own exchanges

    def __init__(self, config: Any, inputs: TrainerInputs, head_loss: HeadLoss) -> None:
        self.config, self.device = config, config.device
        # Private, so that they take no name from a subclass in another package.
        self._inputs, self._head_loss = inputs, head_loss

    @cached_property
    def settings(self) -> Any:
        return self.config.trainer

    @classmethod
    def defaults(cls, config: Any, info: DatasetInfo) -> dict[str, Any]:
        """Return the keys whose defaults differ for this trainer, on such data."""
        return {}

    @classmethod
    def check(cls, config: Any, info: DatasetInfo) -> None:
        """Raise `InputError` if it cannot run. ``info`` covers the sites that use it."""

    @abstractmethod
    def loss(self, network: Any, batch: Batch) -> Tensor:
        """Return a batch's mean loss."""

    def strategy_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return cross-entropy on m × C soft labels, or under FedCova its covariance loss."""
        return self._head_loss(outputs, targets)

    def soft_labels(self, site: Site, model: ModelOutputs) -> Array | None:
        """Return n × C weights for the rows without a single label. Called before each round."""
        return None

    def outputs(self, network: Any, site: Site) -> Tensor | None:
        """Return the network's outputs for every row, if a plain forward pass would not do."""
        return None

    def predict(self, site: Site, probabilities: Callable[[], Array]) -> Array | None:
        """Improve on the model's n × C probabilities for the site's own rows, if it can.

        A row of zeros says that it has no evidence on that row.
        """
        return None

    # Its own exchanges. These are called if any site has this trainer.

    @classmethod
    def init(cls, federation: Federation, config: Any) -> tuple[Tensors, Tensors]:
        """On the server: return the constants and first totals of its `TrainerInputs`."""
        return {}, {}

    @classmethod
    def statistics(cls, site: Site, config: Any, constants: Tensors) -> Tensors:
        """At every site that has trained: return its part of the next totals."""
        return {}

    @classmethod
    def propagate(cls, federation: Federation, model: Any) -> None:
        """On the server: spread the labels across sites, or at the end a `SharedModel`'s scores."""
