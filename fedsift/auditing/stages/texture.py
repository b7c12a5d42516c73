"""Stage 1, features: fixed random features of images, for a run that has no frozen encoder."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedsift.core.arrays import Array
from fedsift.core.lazy_rows import Rows

_MAX_SIDE = 32  # in pixels; larger images are scaled down
_PATCH_SIDE = 5  # in pixels, which is also the side of a filter
_FILTER_COUNT = 128
_THRESHOLD = 0.5  # a filter's response counts as far as its magnitude exceeds this
_VARIANCE_FLOOR = 0.002  # added to a patch's variance, so that a flat patch is not amplified
_POOLING_SIDE = 2  # responses are averaged over the cells of a grid with this side
_COLOUR_SIDE = 8  # and so are the colours
_BATCH_SIZE = 16  # so that a batch's responses stay in the processor's cache


@torch.no_grad()
def texture_features(images: Rows, rng: np.random.Generator) -> Array:
    """Describe images by their coarse colours and their responses to random filters.

    This is the single-layer network of Coates, Ng and Lee (2011), with no training.

    Args:
        images: n × channels × height × width, as floats or as integers up to 255.
        rng: Draws the filters, and so must be the same at every site.

    Returns:
        n × d vectors. For images with a side under 16 pixels, they are just the pixels.
    """
    batches = (_as_float(batch) for batch in images.split(_BATCH_SIZE))
    if min(images.shape[2:]) < _MAX_SIDE // 2:
        return torch.cat(list(batches)).flatten(1).numpy()

    filters = _random_filters(images.shape[1], rng)
    size = (min(images.shape[2], _MAX_SIDE), min(images.shape[3], _MAX_SIDE))
    pooling = torch.kron(_pooling_matrix(size[0]), _pooling_matrix(size[1]))

    # One array is filled in place. A list of small blocks would lie scattered between the large
    # temporary ones, and keep their memory from being freed.
    features = None
    for number, batch in enumerate(batches):
        resized = batch
        if batch.shape[2:] != size:
            resized = functional.adaptive_avg_pool2d(batch, size)
        block = _batch_features(resized, filters, pooling)
        if features is None:
            features = np.empty((len(images), block.shape[1]), np.float32)
        start = _BATCH_SIZE * number
        features[start : start + _BATCH_SIZE] = block.numpy()
    return np.asarray(features)


def _as_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255


def _random_filters(channels: int, rng: np.random.Generator) -> Tensor:
    """Draw convolution filters, each with a mean of 0 and a length of 1."""
    shape = (_FILTER_COUNT, channels, _PATCH_SIDE, _PATCH_SIDE)
    filters = torch.from_numpy(rng.standard_normal(shape, np.float32))
    centred = filters - filters.mean((1, 2, 3), keepdim=True)
    return functional.normalize(centred.flatten(1)).view(shape)


def _pooling_matrix(side: int) -> Tensor:
    """Return the cells × patches matrix that averages responses along one side of an image."""
    patch_count = side - _PATCH_SIDE + 1
    return functional.adaptive_avg_pool1d(torch.eye(patch_count), _POOLING_SIDE).T.contiguous()


def _batch_features(images: Tensor, filters: Tensor, pooling: Tensor) -> Tensor:
    """Return each image's pooled positive responses, pooled negative responses and colours."""
    centred = images - images.mean((1, 2, 3), keepdim=True)
    responses = functional.conv2d(centred.contiguous(memory_format=torch.channels_last), filters)
    responses = responses.permute(0, 2, 3, 1).flatten(1, 2)  # images × patches × filters
    # A filter's mean is zero, so dividing by a patch's deviation is enough to standardise it.
    responses.div_(_patch_deviations(centred)[..., None])

    positive = (responses - _THRESHOLD).relu_()
    negative = responses.neg_().sub_(_THRESHOLD).relu_()  # overwrites the responses
    colours = functional.adaptive_avg_pool2d(images, _COLOUR_SIDE) / 4
    parts = [(pooling @ positive).mT, (pooling @ negative).mT, colours]
    return torch.cat([part.flatten(1) for part in parts], 1)


def _patch_deviations(images: Tensor) -> Tensor:
    """Return the standard deviation of each patch, as images × patches."""
    moments = torch.stack([images.mean(1), images.square().mean(1)])
    # Multiplying by these takes a moving average along one side.
    down = torch.eye(images.shape[2]).unfold(1, _PATCH_SIDE, 1).mean(2)
    across = torch.eye(images.shape[3]).unfold(1, _PATCH_SIDE, 1).mean(2)
    means, mean_squares = (down.T @ moments @ across).flatten(2)
    return torch.sqrt((mean_squares - means.square()).relu_() + _VARIANCE_FLOOR)
