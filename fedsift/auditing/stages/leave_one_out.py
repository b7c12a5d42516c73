"""Stage 2, scores: what a ridge regression would say of each row, had it never seen that row.

The regression predicts one-hot labels Y from fixed features Φ. Its fitted values are HY, where
H = Φ(ΦᵀΦ + Λ)⁻¹Φᵀ is the *hat matrix*, and its diagonal entry hᵢ is row i's *leverage*. Without
row i, the fitted value fᵢ would be

    (fᵢ − hᵢyᵢ) / (1 − hᵢ)

So nothing is refitted, and no yᵢ enters its own result. A group of rows is left out likewise, with
its block of H in the place of hᵢ.

`cross_validate` chooses the regression that all sites share, from their sums, and `leave_rows_out`
applies the formula. `fit_ridge` is for a regression that one site fits alone. `fit_blend` combines
the outputs of several regressions, and `site_reliability` weighs the sites.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from fedsift.auditing.stages.thresholds import MIN_LOG_LIKELIHOOD_GAIN
from fedsift.core.arrays import Array, Indices
from fedsift.methods.ridge import RidgeSolver

PENALTIES = 10 ** np.arange(-2.5, 3.6, 0.5)  # those that cross-validation chooses among

_RELIABILITY_PSEUDO_ROWS = 5
_MAX_RELIABILITY = 2  # only one step is taken towards the weighted fit, and more would overshoot
_MIN_RELATIVE_PENALTY = 1e-6  # of the trace: a smaller penalty would not outweigh float32's error

# Limits of memory on the blocks of H.
_MAX_HAT_VALUES = 2**24  # rows × the size of a block
_BLOCK_SIZE_RANGE = (16, 1024)  # within which that sets the maximum size of a block
_BATCH_ROWS = 2048

Blocks = Sequence[Indices]
"""Rows that are left out together. For each size s > 1, a g × s array has its g groups' rows."""


@dataclass(frozen=True)
class RegressionSums:
    """The sums that a regression needs. Sites' sums add up to those of the pooled rows.

    The first feature must be the constant 1.

    Attributes:
        gram: D × D, Σ φφᵀ.
        moments: D × C, Σ φyᵀ.
        squares: Σ ‖y‖².
        noise_variance: The variance of any privacy noise on each of the moments.
        added_diagonal: What has been added to the Gram matrix, to outweigh such noise in it.
    """

    gram: Array
    moments: Array
    squares: float
    noise_variance: float = 0
    added_diagonal: float = 0


class BestRidge(NamedTuple):
    """The best regression, and the cross-validated squared error of each kernel's best penalty."""

    ridge: RidgeSolver
    errors: list[float]


def cross_validate(sums: RegressionSums, rows: float, kernels: Iterable[Array]) -> BestRidge:
    """Choose a kernel and a penalty by generalised cross-validation (Golub, Heath and Wahba, 1979).

    The criterion is ‖Y − ΦW‖² / (1 − tr H / n)². It is the leave-one-out error if every row had the
    mean leverage, and so needs only the sums.

    Args:
        sums: Over all sites.
        rows: n, the number of independent rows.
        kernels: For each, the scales of all features but the constant. 0 leaves a feature out.
    """
    # Centring takes out the constant, whose scale would swamp the eigenvalues.
    row_count = sums.gram[0, 0]
    mean_features = sums.gram[0, 1:] / row_count
    centred = replace(
        sums,
        gram=sums.gram[1:, 1:] - row_count * np.outer(mean_features, mean_features),
        moments=sums.moments[1:] - np.outer(mean_features, sums.moments[0]),
    )

    kernel_errors = []
    kernel_penalties = []
    for scales in kernels:
        error, feature_penalties = _best_penalty(centred, rows, scales)
        kernel_errors.append(error)
        kernel_penalties.append(np.append(0, feature_penalties))  # the constant has none

    ridge = RidgeSolver.of_gram(sums.gram, kernel_penalties[int(np.argmin(kernel_errors))])
    return BestRidge(ridge.in_float32(), kernel_errors)


def _best_penalty(centred: RegressionSums, rows: float, scales: Array) -> tuple[float, Array]:
    """Return one kernel's lowest error over `PENALTIES`, and the penalty on each feature there.

    In the eigenvectors of the Gram matrix, the regression falls apart into one for each direction.
    So one decomposition serves all penalties.
    """
    used = np.flatnonzero(scales)
    scaled_gram = centred.gram[np.ix_(used, used)] * np.outer(scales[used], scales[used])
    eigenvalues, vectors = eigh(scaled_gram.astype(np.float32), driver="evd", check_finite=False)
    eigenvalues = eigenvalues.clip(min=0)
    basis = vectors * scales[used, None]
    squared_moments = np.square(basis.T @ centred.moments[used]).sum(1)

    # Without differential privacy, these two adjustments are 0.
    classes = centred.moments.shape[1]
    squared_noise = classes * centred.noise_variance * np.square(basis).sum(0)
    data_eigenvalues = eigenvalues - centred.added_diagonal

    # ‖Y − ΦW‖² = ‖Y‖² − 2 tr(WᵀΦᵀY) + ‖ΦW‖², for each penalty.
    penalties = PENALTIES.clip(min=_MIN_RELATIVE_PENALTY * eigenvalues.sum())
    inverses = 1 / (eigenvalues + penalties[:, None])
    residuals = centred.squares - 2 * inverses @ (squared_moments - squared_noise)
    residuals += np.square(inverses) @ (data_eigenvalues.clip(min=0) * squared_moments)
    mean_leverages = (inverses @ data_eigenvalues / rows).clip(0, 0.99)
    errors = residuals / np.square(1 - mean_leverages)

    # Scaling a feature by s is the same as dividing its penalty by s².
    feature_penalties = np.full(len(scales), np.inf)
    feature_penalties[used] = penalties[errors.argmin()] / np.square(scales[used])
    return float(errors.min()), feature_penalties


def signal_gain(error_before: float, error_after: float, rows: float) -> float:
    """Return by what share a better regression raises the ratio of signal to noise.

    A rare class leaves nearly all of its variance unexplained, so the error itself would hardly
    move. What chance could give is taken off first.

    Args:
        error_before: The cross-validated squared error, as a share of the targets' variance.
        error_after: The same for the better regression.
        rows: The number of rows behind those errors.
    """
    by_chance = 2 * MIN_LOG_LIKELIHOOD_GAIN / rows
    error_reduction = 1 - error_after / max(error_before, 1e-9) - by_chance
    return error_reduction / max(1 - error_before, by_chance)


def group_blocks(groups: Indices) -> Blocks:
    """Return the `Blocks` of n rows, given each one's group. A very large group is cut in parts."""
    order = groups.argsort(kind="stable")
    sorted_groups = groups[order]
    max_size = np.clip(_MAX_HAT_VALUES // max(len(groups), 1), *_BLOCK_SIZE_RANGE)
    place_in_group = np.arange(len(order)) - sorted_groups.searchsorted(sorted_groups)
    starts = np.flatnonzero(place_in_group % max_size == 0)
    sizes = np.diff(starts, append=len(order))

    blocks = []
    for size in np.unique(sizes[sizes > 1]):
        positions = starts[sizes == size, None] + np.arange(size)
        blocks.append(order[positions])
    return blocks


def append_hat_blocks(leverages: Array, blocks: Blocks, hat: Callable[[Indices], Array]) -> Array:
    """Return one flat array, with the leverages and then each group's block of H.

    Args:
        leverages: n, the diagonal of H.
        blocks: From `group_blocks`.
        hat: Takes the g × s rows of some groups, and returns their g × s × s blocks of H.
    """
    entries = [leverages]
    for groups in blocks:
        for batch in np.array_split(groups, 1 + groups.size // _BATCH_ROWS):
            entries.append(hat(batch).ravel())
    return np.concatenate(entries)


def leave_rows_out(fitted: Array, targets: Array, leverages: Array, blocks: Blocks = ()) -> Array:
    """Return the n × C values that a regression would fit to each row if it lacked that row.

    Args:
        fitted: n × C, the outputs of the regression on all rows.
        targets: n × C, what it was fitted to.
        leverages: n, with 0 for a row that took no part; then any entries of `append_hat_blocks`.
        blocks: The groups of those entries. Their rows are left out together.
    """
    diagonal, block_entries = np.split(leverages, [len(fitted)])
    diagonal = diagonal.clip(max=0.999)[:, None]
    outputs = np.asarray((fitted - diagonal * targets) / (1 - diagonal))
    for groups in blocks:
        # For a group with the block B of H, the formula is y − (I − B)⁻¹(y − f).
        size = groups.shape[1]
        hats, block_entries = np.split(block_entries, [groups.size * size])
        complement = 1.001 * np.eye(size) - hats.reshape(-1, size, size)  # never singular
        residuals = (targets - fitted)[groups]
        outputs[groups] = targets[groups] - np.linalg.solve(complement, residuals)
    return outputs


def fit_ridge(
    features: Array, targets: Array, penalty: float, blocks: Blocks = ()
) -> tuple[Array, Array]:
    """Fit a ridge regression to one site's n × D features. All are penalised, even a constant.

    Returns:
        The D × C weights, and the n × C outputs of `leave_rows_out`.
    """
    row_count, width = features.shape
    if row_count < width:
        # The dual form is smaller: H = I − λ(ΦΦᵀ + λI)⁻¹.
        ridge = RidgeSolver.of_gram(features @ features.T, penalty)
        weights = features.T @ ridge.solve(targets).astype(features.dtype)
        whitened = np.sqrt(penalty) * ridge.root

        def hat(groups: Indices) -> Array:
            return np.asarray(np.eye(groups.shape[1]) - whitened[groups] @ whitened[groups].mT)

        diagonal = 1 - np.square(whitened).sum(1)
    else:
        ridge = RidgeSolver.of_gram(features.T @ features, penalty).in_float32()
        weights = ridge.solve(features.T @ targets)
        whitened = features @ ridge.root

        def hat(groups: Indices) -> Array:
            return np.asarray(whitened[groups] @ whitened[groups].mT)

        diagonal = np.square(whitened).sum(1)
    leverages = append_hat_blocks(diagonal, blocks, hat)
    return weights, leave_rows_out(features @ weights, targets, leverages, blocks)


def site_reliability(outputs: Array, targets: Array, usual_error: float) -> float:
    """Return a weight for a site's rows, as in weighted least squares. It is 1 for a usual site.

    It is the slope of the targets on the outputs, divided by how far they scatter around them
    relative to all sites. Wrong labels lower it in both ways. A few pseudo-rows pull both to 1.

    Args:
        outputs: n × C, from `leave_rows_out`.
        targets: n × C, centred like the outputs.
        usual_error: The mean squared error of a row, over all sites.
    """
    slope = ((outputs * targets).sum() + 1) / (np.square(outputs).sum() + 1)
    relative_error = np.square(targets - outputs).sum() / max(usual_error, 1e-9)
    scatter = (relative_error + _RELIABILITY_PSEUDO_ROWS) / (
        len(targets) + _RELIABILITY_PSEUDO_ROWS
    )
    return float(np.clip(slope / scatter, 0, _MAX_RELIABILITY))


def inner_products(predictions: Iterable[Array], targets: Array) -> Array:
    """Return the (k + 1) × (k + 1) inner products of k predictions and their targets, each n × C.

    The targets come last. Sites' results add up, and are all that `fit_blend` needs.
    """
    vectors = np.stack([array.ravel() for array in (*predictions, targets)]).astype(np.float64)
    return np.asarray(vectors @ vectors.T)


def fit_blend(products: Array) -> tuple[Array, float]:
    """Return the best weights of k predictions, and their squared error, from `inner_products`.

    This is Breiman's stacking (1996). Negative weights are ruled out: they would let two
    predictions that leave a row out in different ways cancel each other, and leave its own label.
    """
    from scipy.optimize import nnls  # slow to import

    # Any vectors with these inner products pose the same least-squares problem as the rows do.
    eigenvalues, vectors = eigh(products)
    root = (vectors * np.sqrt(eigenvalues.clip(min=0))).T
    weights, residual = nnls(root[:, :-1], root[:, -1])
    return weights, float(residual) ** 2
