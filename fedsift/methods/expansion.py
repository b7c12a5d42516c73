"""Fixed random features, which let a linear model fit curves without learning from any label."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedsift.core.lazy_rows import Rows
from fedsift.methods.neighbours import Array

KERNELS = {  # the weights of an `Expansion`'s blocks
    "linear": (1, 0, 0, 0),
    "additive": (1, 1, 0, 0),
    "pairwise": (1, 1, 4, 0),
    "radial": (1, 0, 0, 10),
    "mild": (4, 1, 1, 1),
    "all": (1, 1, 1, 1),
}
FEW_COLUMNS = 256  # past this, single columns and pairs are too many to try

_CACHED_ROWS = 64  # whose waves stay in the processor's cache
_SIDE, _PATCH, _FILTERS, _CELLS, _BATCH = 32, 5, 128, 2, 16


class Expansion:
    """Φ: a constant, and then four blocks of about unit length.

    They are the ``columns`` that vary most, and ``waves`` Fourier features: of single columns, of
    pairs of columns and of the whole row. Their inner products approach a linear, an additive, a
    pairwise and an RBF kernel.
    """

    def __init__(
        self, mean: Array, variances: Array, columns: int, waves: int, rng: np.random.Generator
    ) -> None:
        width, self._mean = len(mean), mean
        self.length = math.sqrt(variances.sum()) or 1.0  # of a centred row
        self.columns = np.sort(by_variance(variances)[:columns])
        curved = np.flatnonzero(np.abs(variances - mean * (1 - mean)) > 1e-5)  # not just 0 or 1
        single = min(max(waves // 4, 2 * len(curved)), waves // 2) * bool(len(curved))
        single, pairs = (single, (waves - single) // 2) if width <= FEW_COLUMNS else (0, 0)
        # A rare category's deviation is small, and must not be blown up.
        deviations = np.sqrt(np.maximum(variances, variances.mean() / 4)).clip(min=1e-9)[:, None]
        self._phases = rng.uniform(0, 2 * math.pi, waves).astype(np.float32)
        turns = np.arange(single) // max(len(curved), 1)
        # Few waves must not be wasted: a column's first two are like a square and like a cube.
        speeds = np.where(turns < 2, 1 + 0.6 * turns, 1.3 * rng.standard_normal(single))
        self._phases[:single][turns < 2] = turns[turns < 2] * math.pi / 2
        blocks = [
            _frequencies(width, np.resize(curved, (single, 1)), speeds[:, None]) / deviations,
            _pairs(width, pairs, rng) / deviations,
            rng.standard_normal((width, waves - single - pairs)) * math.sqrt(2) / self.length,
        ]
        counts = [block.shape[1] for block in blocks]
        self.widths = [len(self.columns), *counts]
        self.width = 1 + sum(self.widths)
        self._frequencies = np.hstack(blocks).astype(np.float32)
        self._heights = np.sqrt(2 / np.repeat(counts, counts), dtype=np.float32)

    def __call__(self, rows: Array) -> Array:
        centred = np.asarray(rows - self._mean, np.float32)
        features, first = np.empty((len(rows), self.width), np.float32), 1 + len(self.columns)
        features[:, 0] = 1
        features[:, 1:first] = centred[:, self.columns] / np.float32(self.length)
        step = max(_CACHED_ROWS, len(self._mean))  # wide rows are spent on the product anyway
        for start in range(0, len(rows), step):
            waves = centred[start : start + step] @ self._frequencies
            np.cos(np.add(waves, self._phases, out=waves), out=waves)
            np.multiply(waves, self._heights, out=features[start : start + step, first:])
        return features

    def sizes(self, value: float) -> Array:
        """Return each feature's usual size, given that of a row's values which are not zero."""
        linear = np.full(len(self.columns), value / self.length)
        return np.concatenate([[1], linear, self._heights / math.sqrt(2)], dtype=np.float32)

    def kernels(self) -> list[Array]:
        """Return the blocks' scales, feature by feature, under each of the `KERNELS`."""
        weights = np.array([*KERNELS.values()]) * np.array(self.widths).astype(bool)
        distinct = np.unique(weights / weights.sum(1, keepdims=True).clip(min=1), axis=0)
        return [np.repeat(np.sqrt(own), self.widths) for own in distinct]


def by_variance(variances: Array) -> NDArray[np.intp]:
    """Return the columns, those that vary most first. Standard scores stay in their order."""
    return (-variances.round(4)).argsort(kind="stable")


def _pairs(width: int, count: int, rng: np.random.Generator) -> Array:
    turns = [rng.permutation(width) for _ in range(2 * count // width + 1)]
    chosen = np.concatenate(turns)[: 2 * count].reshape(count, 2)
    return _frequencies(width, chosen, rng.standard_normal((count, 2)) / math.sqrt(2))


def _frequencies(width: int, columns: NDArray[np.intp], speeds: Array) -> Array:
    """Return width × count frequencies, each of which involves only its own few columns."""
    frequencies = np.zeros((width, len(columns)))
    frequencies[columns, np.arange(len(columns))[:, None]] = speeds
    return frequencies


def _cell_weights(side: int) -> Tensor:
    """Return the cells × side matrix that takes each cell's mean."""
    return functional.adaptive_avg_pool1d(torch.eye(side), _CELLS).T.contiguous()


def _deviations(images: Tensor) -> Tensor:
    """Return that of each patch of each image, with a floor."""
    moments = torch.stack([images.mean(1), images.square().mean(1)])
    down, across = (torch.eye(n).unfold(1, _PATCH, 1).mean(2) for n in images.shape[2:])
    means, squares = (down.T @ moments @ across).flatten(2)
    return torch.sqrt((squares - means.square()).relu_() + 0.002)


@torch.no_grad()
def texture(images: Rows, rng: np.random.Generator) -> Array:
    """Describe images by their coarse colours and their responses to random filters.

    This is the single-layer network of Coates, Ng and Lee (2011), with no training.
    """
    batches = (
        batch if batch.is_floating_point() else batch / 255 for batch in images.split(_BATCH)
    )
    if min(images.shape[2:]) < _SIDE // 2:
        return torch.cat(list(batches)).flatten(1).numpy()
    shape = _FILTERS, images.shape[1], _PATCH, _PATCH
    filters = torch.from_numpy(rng.standard_normal(shape, np.float32))
    filters = functional.normalize((filters - filters.mean((1, 2, 3), keepdim=True)).flatten(1))
    described, size = None, (min(images.shape[2], _SIDE), min(images.shape[3], _SIDE))
    down, across = (_cell_weights(side - _PATCH + 1) for side in size)
    cells, filters = torch.kron(down, across), filters.view(shape)
    for number, batch in enumerate(batches):
        small = functional.adaptive_avg_pool2d(batch, size) if batch.shape[2:] != size else batch
        # A filter's mean is zero, so a patch need only be divided by its deviation.
        centred = small - small.mean((1, 2, 3), keepdim=True)
        maps = functional.conv2d(centred.contiguous(memory_format=torch.channels_last), filters)
        maps = maps.permute(0, 2, 3, 1).flatten(1, 2).div_(_deviations(centred)[..., None])
        pooled = [(cells @ m.relu_()).mT for m in (maps - 0.5, maps.neg_().sub_(0.5))]
        colours = functional.adaptive_avg_pool2d(small, 8) / 4
        block = torch.cat([part.flatten(1) for part in (*pooled, colours)], 1)
        if described is None:  # a list of small blocks would keep the large ones between them
            described = np.empty((len(images), block.shape[1]), np.float32)
        described[_BATCH * number :][:_BATCH] = block.numpy()
    return np.asarray(described)
