"""What a task is given at a site: the site, its trainer, and the node's network to train with.

Most tasks take a `TaskContext`, which has only the rows that train. `TaskContext.fit` is a site's
local training. A task that also judges the held-out rows takes an `AuditContext`.
"""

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
from fedsift.models.training.strong_augment import distort
from fedsift.privacy.limits import Limits
from fedsift.store.audit_figures import Totals


@dataclass(frozen=True)
class TaskContext:
    """One site, with the means to run and train a network on its n training rows.

    Attributes:
        site: The rows that train, their labels, and the site's state.
        config: The run's settings.
        trainer: The site's trainer.
        initial_weights: The untrained network's weights, which follow from the seed.
        stopping: If some labels are set aside for early stopping, a mask of their m rows and
            their m × C evidence.
    """

    site: Site
    config: Config
    trainer: Trainer
    initial_weights: Tensors
    stopping: tuple[NDArray[np.bool_], Evidence] | None
    _network: Network

    @property
    def settings(self) -> Any:
        """The ``strategy`` section of the run's settings."""
        return self.config.strategy

    @property
    def limits(self) -> Limits:
        """The limits on what the site may send."""
        return Limits.of(self.config)

    @property
    def learning_rate(self) -> float:
        """This round's learning rate, according to the schedule."""
        return learning_rate(self.config, self.site.round)

    @property
    def fixed_tensors(self) -> SiteFixedTensors:
        """The site's copy of the network's frozen and constant tensors."""
        return SiteFixedTensors(self.site, self._network, self.config)

    def network(self, weights: Tensors) -> Network:
        """Load these weights into the node's network, and return it.

        A node has only one network, so the next call replaces its weights. The frozen and constant
        tensors are filled in if ``weights`` lacks them.
        """
        if any(name not in weights for name in self._network.layout.fixed):
            weights = self.fixed_tensors.agreed() | weights
        return self._network.load(weights)

    def outputs(self, weights: Tensors) -> Tensor:
        """Return the outputs for all n rows of the network with these weights, on the CPU."""
        network = self.network(weights)
        trainer_outputs = self.trainer.outputs(network, self.site)
        if trainer_outputs is not None:
            return trainer_outputs
        return infer(network, self.site.rows_on(self.config.device))

    def augmented_outputs(self, weights: Tensors, rows: Rows) -> Tensor:
        """Augment some rows, and return their outputs. All calls in a round get the same draws."""
        rng = self.site.rng("augmented outputs")
        with seeded(rng, self.config.device):
            return infer(self.network(weights), rows, transform=self._augmenter(rng))

    def train(
        self, weights: Tensors, loss: Loss | None = None, labelled_only: bool = False
    ) -> tuple[Tensors, int, float]:
        """Load these weights and `fit` them.

        Returns:
            The trained weights on the CPU, the number of rows that trained, and their summed loss.
        """
        network = self.network(weights)
        row_count, summed_loss = self.fit(network, loss, labelled_only=labelled_only)
        return state_of(network, weights), row_count, summed_loss

    def fit(
        self,
        network: Network,
        loss: Loss | None = None,
        step: bool = True,
        labelled_only: bool = False,
    ) -> tuple[int, float]:
        """Train a network in place for one round, on the site's labelled rows.

        Args:
            network: The result of `network`.
            loss: Takes the network and a `Batch`. The default is the trainer's loss.
            step: If false, the weights stay as they are, and a pass over the rows leaves the
                gradient of their mean loss in the network.
            labelled_only: Whether to take the rows that have a target in place of
                `Trainer.epoch_rows`, as a loss that is not the trainer's may need.

        Returns:
            The number of rows that trained, and their mean loss times that number.
        """
        site = self.site
        device = self.config.device
        batch_size = self.config.trainer.batch_size
        loss_function = loss or self.trainer.loss

        memberships = site.memberships
        training_rows = memberships.any(1).nonzero().flatten().numpy()
        if not labelled_only:
            training_rows = self.trainer.epoch_rows(site, training_rows)
        row_count = len(np.unique(training_rows))
        network.zero_grad()
        if not row_count:
            return 0, 0.0

        all_targets = memberships.to(device)
        epochs = epochs_of_round(site.round, self.config.trainer.epochs)
        rng = site.rng()
        augment = self._augmenter(rng)
        strongly = partial(distort, rng=rng)
        batch_site = site.for_loss()

        def batch_losses() -> Iterator[Tensor]:
            for epoch, indices in shuffled_batches(training_rows, batch_size, epochs, rng):
                targets = all_targets.index_select(0, indices.to(device, non_blocking=True))
                batch = Batch(batch_site, indices, targets, epoch, rng, augment, strongly)
                batch_loss = network.penalised(loss_function(network, batch))
                if not step:  # the gradients add up, so each batch counts by its share of the rows
                    batch_loss = batch_loss * (len(indices) / len(training_rows))
                yield batch_loss

        start_training(network, row_count)
        optimizer = optimizer_for(network, self.config, site.round) if step else None
        with seeded(site.rng("dropout"), device):
            mean_loss = float(take_steps(batch_losses(), optimizer))
        network.check_fixed()

        if not step:  # the batches' shares were to be added, but `take_steps` has averaged them
            mean_loss *= steps_per_epoch(len(training_rows), batch_size)
        return row_count, mean_loss * row_count

    def _augmenter(self, rng: np.random.Generator) -> Callable[[Tensor], Tensor]:
        settings = self.config.trainer
        names = settings.augment or "none"
        return partial(augment_images, names=names, rng=rng, padding=settings.crop_padding)


@dataclass
class AuditContext:
    """The context of a task that also needs the rows which are held out from training.

    The attributes from ``verdicts`` on are the task's to set. They do not leave the site: if there
    are verdicts, the node writes them and the rest into the site's folder.

    Attributes:
        training: The context of the training rows alone.
        site: All rows, with the training rows first. It shares its state with ``training.site``.
        reviewable: Whether the rows are from the user's data, so that a person can review them.
        verdicts: The site's audit.
        totals: The audit's figures, for a deployed site's own result.json.
        grounds: For reviewable rows, what ``fedsift review`` needs.
        alone: How the shared model compares with one that the site trains alone.
        adapted: The whole state of a network that does better at this site than the shared one.
        temperature: The temperature that calibrates the ``adapted`` network.
    """

    training: TaskContext
    site: Site
    reviewable: bool = False
    verdicts: Verdicts | None = None
    totals: Totals | None = None
    grounds: Grounds | None = None
    alone: Alone | None = None
    adapted: Tensors | None = None
    temperature: float = 1

    @property
    def limits(self) -> Limits:
        """The limits on what the site may send."""
        return self.training.limits

    @property
    def held(self) -> int:
        """The number of held-out rows."""
        return len(self.site.evidence) - len(self.training.site.evidence)
