"""The one training loop."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsift.models.training.optimizers import Optimizer

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def steps_for(rows: int, batch_size: int) -> int:
    """Return the batches of one pass. They are of equal size, so none has a single row."""
    return max(1, min(math.ceil(rows / (batch_size or rows)), rows // 2))


def epochs_of(round: int, epochs: int) -> range:
    """Return the numbers of a round's epochs, which count from 0 across rounds."""
    return range((round - 1) * epochs, round * epochs)


def batches(
    rows: NDArray[np.int64], batch_size: int, epochs: range, rng: np.random.Generator
) -> Iterator[tuple[int, Tensor]]:
    """Yield each step's epoch, and its share of these row numbers."""
    steps = steps_for(len(rows), batch_size)
    for epoch in epochs:
        for chosen in torch.from_numpy(rng.permutation(rows)).tensor_split(steps):
            yield epoch, chosen


def start_training(network: nn.Module, rows: int) -> None:
    """One row has no statistics, so its BatchNorm goes on using the running ones."""
    network.train()
    for layer in network.modules() if rows == 1 else ():
        if isinstance(layer, BATCH_NORMS):
            layer.eval()


def descend(losses: Iterable[Tensor], optimizer: Optimizer | None) -> Tensor:
    """Take a step on each loss as it is made, and return their mean.

    A loss is a number, or one for each site of a cohort. Without an optimiser, the gradients
    add up.
    """
    seen = []
    for loss in losses:
        (loss.sum() if loss.ndim else loss).backward()
        if optimizer:
            optimizer.step()
        seen.append(loss.detach())
    if not (mean := torch.stack(seen).mean(0)).isfinite().all():
        raise FloatingPointError("training diverged; lower trainer.learning-rate")
    return mean
