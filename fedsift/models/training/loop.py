"""The one training loop: `shuffled_batches` says which rows to take, and `take_steps` learns.

Between them stands the forward pass, which turns each batch into a loss. A site's is in
`client.context`, and that of many small sites at once in `cohort`.

A step must never wait for a GPU, so nothing here reads a tensor's value before the last step.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsift.models.training.optimizers import Optimizer

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def take_steps(losses: Iterable[Tensor], optimizer: Optimizer | None) -> Tensor:
    """Backpropagate each loss as it is made, step the optimiser, and return the mean loss.

    Args:
        losses: One for each batch: a number, or k numbers for a cohort's k sites.
        optimizer: Without one, the gradients add up in the network.

    Raises:
        FloatingPointError: If the mean loss is not finite.
    """
    history = []
    for loss in losses:
        total = loss.sum() if loss.ndim else loss
        total.backward()
        if optimizer:
            optimizer.step()
        history.append(loss.detach())

    mean_loss = torch.stack(history).mean(0)
    if not mean_loss.isfinite().all():
        raise FloatingPointError("training diverged; lower trainer.learning-rate")
    return mean_loss


def shuffled_batches(
    rows: NDArray[np.int64], batch_size: int, epochs: range, rng: np.random.Generator
) -> Iterator[tuple[int, Tensor]]:
    """Shuffle these row indices in each epoch. Yield each step's epoch and its batch of them."""
    steps = steps_per_epoch(len(rows), batch_size)
    for epoch in epochs:
        shuffled = torch.from_numpy(rng.permutation(rows))
        for indices in shuffled.tensor_split(steps):
            yield epoch, indices


def steps_per_epoch(rows: int, batch_size: int) -> int:
    """Return the number of batches in one pass. A ``batch_size`` of 0 means all rows.

    The batches are of even size, and few enough that none has a single row, as BatchNorm needs two.
    """
    steps = math.ceil(rows / (batch_size or rows))
    return max(1, min(steps, rows // 2))


def epochs_of_round(round: int, epochs: int) -> range:
    """Return the numbers of a round's epochs, which count from 0 across rounds."""
    return range((round - 1) * epochs, round * epochs)


def start_training(network: nn.Module, rows: int) -> None:
    """Put a network in training mode, for a site with this many rows.

    A single row has no batch statistics, so BatchNorm then goes on using its running ones.
    """
    network.train()
    if rows != 1:
        return
    for layer in network.modules():
        if isinstance(layer, BATCH_NORMS):
            layer.eval()
