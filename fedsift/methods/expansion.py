"""Fixed random features, which let a linear model fit curves without learning from any label."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedsift.methods.neighbours import Array

MAX_LINEAR = 2048  # wider rows are projected down to this
_LEAST_RANDOM, _MOST_RANDOM = 384, 1536
_MOST_COLUMNS = 256  # past this, single columns and pairs are too many to try

_SIDE, _PATCH, _FILTERS, _CELLS = 32, 5, 128, 2


class Expansion:
    """Φ, in four blocks of about unit length.

    They are the row itself, and Fourier features of single columns, of pairs of columns and of
    the whole row. Their inner products approach a linear, an additive, a pairwise and an RBF
    kernel.
    """

    def __init__(self, mean: Array, variances: Array, rows: int, rng: np.random.Generator) -> None:
        width, count = len(mean), min(max(2 * rows, _LEAST_RANDOM), _MOST_RANDOM)
        self._mean, self._length = mean, math.sqrt(variances.sum()) or 1.0
        self._projection = None
        if width > MAX_LINEAR:
            projection = rng.standard_normal((width, MAX_LINEAR), np.float32)
            self._projection = projection / math.sqrt(MAX_LINEAR)
        narrow = width <= _MOST_COLUMNS
        # A rare category's deviation is small, and must not be blown up.
        deviations = np.sqrt(np.maximum(variances, variances.mean() / 4)).clip(min=1e-9)[:, None]
        blocks = [
            1.3 * _sparse(width, 1, count // 6 * narrow, rng) / deviations,
            _sparse(width, 2, count // 3 * narrow, rng) / deviations,
            rng.standard_normal((width, count // 2)) * math.sqrt(2) / self._length,
        ]
        counts = [block.shape[1] for block in blocks]
        self.widths = [min(width, MAX_LINEAR), *counts]
        self._frequencies = np.hstack(blocks).astype(np.float32)
        self._phases = rng.uniform(0, 2 * math.pi, sum(counts)).astype(np.float32)
        self._heights = np.sqrt(2 / np.repeat(counts, counts), dtype=np.float32)

    def __call__(self, rows: Array) -> Array:
        centred = np.asarray(rows - self._mean, np.float32)
        waves = np.cos(centred @ self._frequencies + self._phases) * self._heights
        linear = centred if self._projection is None else centred @ self._projection
        return np.hstack([linear / np.float32(self._length), waves])


def _sparse(width: int, columns: int, count: int, rng: np.random.Generator) -> Array:
    """Return width × count frequencies, each of which involves only so many columns."""
    frequencies = np.zeros((width, count))
    turns = [rng.permutation(width) for _ in range(columns * count // width + 1)]
    chosen = np.concatenate(turns)[: columns * count].reshape(count, columns)
    frequencies[chosen, np.arange(count)[:, None]] = rng.standard_normal((count, columns))
    return frequencies / math.sqrt(columns)


@torch.no_grad()
def texture(images: Tensor, rng: np.random.Generator) -> Array:
    """Describe images of bytes by their coarse colours and their responses to random filters.

    This is the single-layer network of Coates, Ng and Lee (2011), with no training.
    """
    if min(images.shape[2:]) < _SIDE // 2:
        return (images.flatten(1) / 255).numpy()
    shape = _FILTERS, images.shape[1], _PATCH, _PATCH
    filters = torch.from_numpy(rng.standard_normal(shape, np.float32))
    filters = functional.normalize((filters - filters.mean((1, 2, 3), keepdim=True)).flatten(1))
    described, size = [], (min(images.shape[2], _SIDE), min(images.shape[3], _SIDE))
    for batch in images.split(64):
        small = functional.adaptive_avg_pool2d(batch / 255, size)
        patches = functional.unfold(small, _PATCH)
        patches = patches - patches.mean(1, keepdim=True)
        patches = patches / (patches.square().mean(1, keepdim=True) + 0.002).sqrt()
        maps = (filters @ patches).unflatten(2, [n - _PATCH + 1 for n in size])
        pooled = [functional.adaptive_avg_pool2d((m - 0.5).relu_(), _CELLS) for m in (maps, -maps)]
        colours = functional.adaptive_avg_pool2d(small, 8) / 4
        described.append(torch.cat([part.flatten(1) for part in (*pooled, colours)], 1))
    return torch.cat(described).numpy()
