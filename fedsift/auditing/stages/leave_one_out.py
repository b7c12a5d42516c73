"""Stage 2, scores: what a ridge regression would say of each row, had it never seen that row.

With fixed features this has a closed form, (fᵢ − hᵢyᵢ) / (1 − hᵢ), where fᵢ is the fitted value and
hᵢ the row's leverage. Nothing is refitted, and no yᵢ enters its own result. A group of rows is left
out likewise, with its block of the hat matrix in the place of hᵢ.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from fedsift.auditing.stages.thresholds import LEARNED_ABOVE
from fedsift.core.tensors import Array
from fedsift.methods.ridge import RidgeSolver

PENALTIES = 10 ** np.arange(-2.5, 3.6, 0.5)  # those that cross-validation chooses among

_PSEUDO_ROWS = 5
_MAX_WEIGHT = 2  # of a site; one step towards the weighted fit would overshoot with more
_ROUNDING = 1e-6  # of the trace: a smaller penalty would not outweigh float32's error
_MAX_HAT_VALUES = 2**24  # rows × the size of a block
_GROUP_SIZES = (16, 1024)  # the range of the largest block

Places = NDArray[np.int64]
Blocks = Sequence[Places]
"""For each size of group above 1, the groups × that size places of their rows."""


@dataclass(frozen=True)
class Sums:
    """Sums over rows, whose first feature is 1. Sites' sums add up to those of the pooled rows.

    Attributes:
        gram: D × D, Σ φφᵀ.
        moments: D × C, Σ φyᵀ.
        squares: Σ ‖y‖².
        noise_variance: That of any privacy noise on each of the moments.
        added_diagonal: What has been added to the Gram matrix, to outweigh such noise in it.
    """

    gram: Array
    moments: Array
    squares: float
    noise_variance: float = 0
    added_diagonal: float = 0


class Choice(NamedTuple):
    """The best regression, and each kernel's least squared error by cross-validation."""

    ridge: RidgeSolver
    errors: list[float]


def cross_validate(sums: Sums, rows: float, kernels: Iterable[Array]) -> Choice:
    """Choose a kernel and a penalty by generalised cross-validation (Golub, Heath and Wahba, 1979).

    The criterion is ‖Y − ΦW‖² / (1 − tr H / n)², where H is the hat matrix.

    Args:
        rows: n, the number of independent rows.
        kernels: For each, the scales of all features but the constant.
    """
    # The constant is taken out beforehand, as its scale would swamp the eigenvalues.
    count = sums.gram[0, 0]
    centre = sums.gram[0, 1:] / count
    gram = sums.gram[1:, 1:] - count * np.outer(centre, centre)
    moments = sums.moments[1:] - np.outer(centre, sums.moments[0])

    least_errors = []
    feature_penalties = []
    for scales in kernels:
        used = np.flatnonzero(scales)
        scaled = gram[np.ix_(used, used)] * np.outer(scales[used], scales[used])
        eigenvalues, vectors = eigh(scaled.astype(np.float32), driver="evd", check_finite=False)
        eigenvalues = eigenvalues.clip(min=0)
        basis = vectors * scales[used, None]
        signal = np.square(basis.T @ moments[used]).sum(1)
        from_noise = moments.shape[1] * sums.noise_variance * np.square(basis).sum(0)

        penalties = PENALTIES.clip(min=_ROUNDING * eigenvalues.sum())
        inverses = 1 / (eigenvalues + penalties[:, None])
        of_rows = eigenvalues - sums.added_diagonal
        residuals = sums.squares - 2 * inverses @ (signal - from_noise)
        residuals += np.square(inverses) @ (of_rows.clip(min=0) * signal)
        mean_leverages = (inverses @ of_rows / rows).clip(0, 0.99)
        errors = residuals / np.square(1 - mean_leverages)

        by_feature = np.full(len(scales), np.inf)
        by_feature[used] = penalties[errors.argmin()] / np.square(scales[used])
        feature_penalties.append(np.append(0, by_feature))
        least_errors.append(float(errors.min()))

    ridge = RidgeSolver.of_gram(sums.gram, feature_penalties[int(np.argmin(least_errors))])
    return Choice(ridge.in_float32(), least_errors)


def signal_gain(error_before: float, error_after: float, rows: float) -> float:
    """Return by what share a better regression raises the ratio of signal to noise.

    A rare class leaves nearly all of its variance unexplained, so the error itself would hardly
    move. What chance could give is taken off first.

    Args:
        error_before: The cross-validated squared error, as a share of the targets' variance.
        error_after: That of the better regression.
    """
    by_chance = 2 * LEARNED_ABOVE / rows
    fall = 1 - error_after / max(error_before, 1e-9) - by_chance
    return fall / max(1 - error_before, by_chance)


def blocks_of(groups: Places) -> Blocks:
    """Return the `Blocks` for each row's group. A very large one is left out in parts."""
    order = groups.argsort(kind="stable")
    largest = np.clip(_MAX_HAT_VALUES // max(len(groups), 1), *_GROUP_SIZES)
    place_in_group = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    starts = np.flatnonzero(place_in_group % largest == 0)
    sizes = np.diff(starts, append=len(order))
    return [order[starts[sizes == s, None] + np.arange(s)] for s in np.unique(sizes[sizes > 1])]


def with_blocks(leverages: Array, blocks: Blocks, hat: Callable[[Places], Array]) -> Array:
    """Append the blocks' entries. ``hat`` gives g × s × s of them, for the places of g groups."""
    parts = (part for each in blocks for part in np.array_split(each, 1 + each.size // 2048))
    return np.concatenate([leverages, *(hat(part).ravel() for part in parts)])


def left_out(fitted: Array, targets: Array, leverages: Array, blocks: Blocks = ()) -> Array:
    """Return n × C fitted values, each without its own row.

    Args:
        leverages: n, with 0 for a row that took no part; then any entries from `with_blocks`.
        blocks: With those, each row is without its whole group.
    """
    diagonal, block_entries = np.split(leverages, [len(fitted)])
    diagonal = diagonal.clip(max=0.999)[:, None]
    outputs = np.asarray((fitted - diagonal * targets) / (1 - diagonal))
    for places in blocks:
        size = places.shape[1]
        hats, block_entries = np.split(block_entries, [places.size * size])
        complement = 1.001 * np.eye(size) - hats.reshape(-1, size, size)
        residuals = (targets - fitted)[places]
        outputs[places] = targets[places] - np.linalg.solve(complement, residuals)
    return outputs


def fit_rows(
    features: Array, targets: Array, penalty: float, blocks: Blocks = ()
) -> tuple[Array, Array]:
    """Fit n × D features that are all at hand. Every one is penalised.

    Returns:
        The D × C weights, and the n × C fitted values `left_out`.
    """
    rows, width = features.shape
    if rows < width:  # the dual form is smaller
        ridge = RidgeSolver.of_gram(features @ features.T, penalty)
        weights = features.T @ ridge.solve(targets).astype(features.dtype)
        whitened = np.sqrt(penalty) * ridge.root

        def hat(places: Places) -> Array:
            return np.asarray(np.eye(places.shape[1]) - whitened[places] @ whitened[places].mT)

        diagonal = 1 - np.square(whitened).sum(1)
    else:
        ridge = RidgeSolver.of_gram(features.T @ features, penalty).in_float32()
        weights = ridge.solve(features.T @ targets)
        whitened = features @ ridge.root

        def hat(places: Places) -> Array:
            return np.asarray(whitened[places] @ whitened[places].mT)

        diagonal = np.square(whitened).sum(1)
    leverages = with_blocks(diagonal, blocks, hat)
    return weights, left_out(features @ weights, targets, leverages, blocks)


def reliability(outputs: Array, targets: Array, usual_error: float) -> float:
    """Return a weight for a site's rows, as weighted least squares would: 1 for a usual site.

    It is how strongly the targets follow the regression, over how far they scatter around it. A few
    pseudo-rows draw both to 1.

    Args:
        outputs: n × C, `left_out`.
        targets: n × C, centred as those are.
        usual_error: The squared error of a row, over all sites.
    """
    slope = ((outputs * targets).sum() + 1) / (np.square(outputs).sum() + 1)
    relative_error = np.square(targets - outputs).sum() / max(usual_error, 1e-9)
    scatter = (relative_error + _PSEUDO_ROWS) / (len(targets) + _PSEUDO_ROWS)
    return float(np.clip(slope / scatter, 0, _MAX_WEIGHT))


def products(predictions: Iterable[Array], targets: Array) -> Array:
    """Return the inner products of some n × C predictions, and last of their targets."""
    flat = np.stack([each.ravel() for each in (*predictions, targets)]).astype(np.float64)
    return np.asarray(flat @ flat.T)


def blend(inner: Array) -> tuple[Array, float]:
    """Return the predictions' best weights, and the squared error with those, from `products`.

    This is Breiman's stacking (1996). Negative weights are ruled out: they would let two
    predictions that leave a row out in different ways cancel each other, and leave its own label.
    """
    from scipy.optimize import nnls  # slow to import

    eigenvalues, vectors = eigh(inner)
    root = (vectors * np.sqrt(eigenvalues.clip(min=0))).T
    weights, residual = nnls(root[:, :-1], root[:, -1])
    return weights, float(residual) ** 2
