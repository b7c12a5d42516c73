"""What a task is given at a site: the site, its trainer, and the node's network to train with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsift.auditing.stages.beliefs import Grounds
from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.client.fixed_tensors import SiteFixedTensors
from fedsift.config.schema import Config
from fedsift.core.evidence import Evidence
from fedsift.core.lazy_rows import Rows
from fedsift.core.site import Site
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch, Loss, Trainer
from fedsift.evaluation.metrics.paired import Alone
from fedsift.models.device import seeded
from fedsift.models.networks.network import Network, infer, state_of
from fedsift.models.training.augment import augment_images
from fedsift.models.training.loop import (
    epochs_of_round,
    shuffled_batches,
    start_training,
    steps_per_epoch,
    take_steps,
)
from fedsift.models.training.optimizers import learning_rate, optimizer_for
from fedsift.privacy.limits import Limits


@dataclass(frozen=True)
class TaskContext:
    site: Site  # the rows that train
    config: Config
    trainer: Trainer
    initial_weights: Tensors  # those that follow from the seed
    stopping: tuple[NDArray[np.bool_], Evidence] | None  # the rows set aside, and their labels
    _network: Network

    @property
    def settings(self) -> Any:
        """The strategy's own keys."""
        return self.config.strategy

    @property
    def limits(self) -> Limits:
        """What the site may send."""
        return Limits.of(self.config)

    @property
    def learning_rate(self) -> float:
        """That of this round, on the schedule."""
        return learning_rate(self.config, self.site.round)

    def network(self, weights: Tensors) -> Network:
        """Return the node's one network, holding these weights until the next call."""
        if any(name not in weights for name in self._network.layout.fixed):
            weights = self.fixed_tensors.agreed() | weights
        return self._network.load(weights)

    @property
    def fixed_tensors(self) -> SiteFixedTensors:
        return SiteFixedTensors(self.site, self._network, self.config)

    def outputs(self, weights: Tensors) -> Tensor:
        """Return a network's outputs for every row, on the CPU."""
        outputs = self.trainer.outputs(network := self.network(weights), self.site)
        return infer(network, self.site.rows_on(self.config.device)) if outputs is None else outputs

    def augmented_outputs(self, weights: Tensors, rows: Rows) -> Tensor:
        """Return a network's outputs for augmented rows. Within a round, the draw is the same."""
        rng = self.site.rng("augmented outputs")
        with seeded(rng, self.config.device):
            return infer(self.network(weights), rows, transform=self._augmenter(rng))

    def _augmenter(self, rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
        settings = self.config.trainer
        names = settings.augment or "none"
        return partial(augment_images, names=names, rng=rng, padding=settings.crop_padding)

    def train(self, weights: Tensors, loss: Loss | None = None) -> tuple[Tensors, int, float]:
        """Train from these weights. Return the new ones, and what `fit` does."""
        network = self.network(weights)
        rows, summed = self.fit(network, loss)
        return state_of(network, weights), rows, summed

    def fit(
        self, network: Network, loss: Loss | None = None, step: bool = True
    ) -> tuple[int, float]:
        """Train in place on the labelled rows. Return their number, and their summed loss.

        Without ``step``, one pass leaves the gradient of the mean loss in the network instead.
        """
        site, settings, device = self.site, self.config.trainer, self.config.device
        targets, rng, loss_of = site.memberships, site.rng(), loss or self.trainer.loss
        labelled = targets.any(1).nonzero().flatten().numpy()
        network.zero_grad()
        if not (rows := len(labelled)):
            return 0, 0.0
        targets, epochs = targets.to(device), epochs_of_round(site.round, settings.epochs)
        augment = self._augmenter(rng)

        def losses() -> Iterator[Tensor]:
            for epoch, chosen in shuffled_batches(labelled, settings.batch_size, epochs, rng):
                own = targets.index_select(0, chosen.to(device, non_blocking=True))
                mean = loss_of(network, Batch(site, chosen, own, epoch, rng, augment))
                mean = network.penalised(mean)
                yield mean if step else mean * (len(chosen) / rows)

        start_training(network, rows)
        optimizer = optimizer_for(network, self.config, site.round) if step else None
        with seeded(site.rng("dropout"), device):
            mean = float(take_steps(losses(), optimizer))
        network.check_fixed()
        return rows, (mean if step else mean * steps_per_epoch(rows, settings.batch_size)) * rows


@dataclass
class AuditContext:
    """For a task that also needs the rows which are held out from training."""

    training: TaskContext
    site: Site  # all rows, the training rows first
    reviewable: bool = False  # whether the rows are the user's own
    verdicts: Verdicts | None = None  # if a task sets them, the node writes the site's audit
    grounds: Grounds | None = None  # and for reviewable rows, what `fedsift review` needs
    alone: Alone | None = None
    adapted: Tensors | None = None  # the whole state of a network that does better here
    temperature: float = 1  # for that

    @property
    def limits(self) -> Limits:
        """What the site may send."""
        return self.training.limits

    @property
    def held(self) -> int:
        return len(self.site.evidence) - len(self.training.site.evidence)
