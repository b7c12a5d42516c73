"""FixMatch (Sohn et al., NeurIPS 2020): pseudo-labels and consistency, for missing labels.

It is only a loss, so the server runs plain FedAvg. The network predicts q for a weakly augmented
view α(u) of an unlabelled row. If it is confident, it must predict that class for a strongly
augmented view A(u) too:

    loss = mean over labelled x of CE(y, α(x))
         + λ_u · mean over unlabelled u of 1[max q ≥ τ] · CE(argmax q, A(u))

The second mean includes the rows below the threshold. So that term starts at 0 and grows with the
network's confidence, and needs no warm-up.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from fedsift import plugin


class FixMatch(plugin.Trainer):
    """FixMatch: for missing labels, train a strong view on a weak view's confident prediction."""

    infers_labels = True
    needs_labels = False

    class Settings(plugin.TrainerSettings):
        """The keys of FixMatch."""

        threshold: float = Field(0.95, ge=0, le=1)
        """The probability τ that a prediction needs to become a pseudo-label."""
        unlabelled_weight: float = Field(1.0, ge=0)
        """The weight λ_u of the loss on the unlabelled rows."""
        unlabelled_ratio: float = Field(7.0, ge=0.1)
        """The ratio μ of unlabelled to labelled rows in a batch. Labelled rows are repeated as
        often as that takes.
        """

    def epoch_rows(self, site: plugin.Site, with_target: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return each unlabelled row once, and about one labelled row for every μ of them."""
        unlabelled = np.setdiff1d(np.arange(len(site.evidence)), with_target)
        if not len(with_target):
            return unlabelled
        wanted = len(unlabelled) / self.settings.unlabelled_ratio
        repeats = max(1, math.ceil(wanted / len(with_target)))
        return np.concatenate([np.tile(with_target, repeats), unlabelled])

    def loss(self, network: plugin.Network, batch: plugin.Batch) -> Tensor:
        """Return the batch's loss, and report the confident pseudo-labels as its rows' targets."""
        is_labelled = batch.targets.any(1)
        with torch.no_grad():
            confidence, classes = network(batch.rows).softmax(1).max(1)
        pseudo_labels = torch.zeros_like(batch.targets).scatter_(1, classes[:, None], 1)
        targets = _by_row(is_labelled, batch.targets, pseudo_labels)
        is_confident = ~is_labelled & (confidence >= self.settings.threshold)
        batch.site.report_targets(targets * (is_labelled | is_confident)[:, None], batch.indices)

        rows = _by_row(is_labelled, batch.rows, batch.view(strong=True))
        losses = plugin.row_losses(network(rows), targets)
        labelled_loss = (losses * is_labelled).sum() / is_labelled.sum().clamp(min=1)
        unlabelled_loss = (losses * is_confident).sum() / (~is_labelled).sum().clamp(min=1)
        total: Tensor = labelled_loss + self.settings.unlabelled_weight * unlabelled_loss
        return total


def _by_row(is_first: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Take each of m rows from ``first`` or ``second``. Indexing by a mask would wait for a GPU."""
    return first.where(is_first.view(-1, *[1] * (first.ndim - 1)), second)
