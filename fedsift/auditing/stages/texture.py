"""Fixed random features of images, for the judge of a run that has no frozen encoder."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedsift.core.lazy_rows import Rows
from fedsift.core.tensors import Array

_SIDE = 32  # in pixels; larger images are scaled down
_PATCH = 5  # the side of a filter
_FILTERS = 128
_CELLS = 2  # responses are averaged over a grid of this side
_BATCH = 16  # images whose responses stay in the processor's cache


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
