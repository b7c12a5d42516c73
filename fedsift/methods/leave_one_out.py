"""Ridge regression, and what it would say of each row had it never seen it.

With fixed features, leaving row i out has a closed form: (fᵢ − hᵢyᵢ) / (1 − hᵢ), where fᵢ is the
fitted value and hᵢ the row's leverage. Nothing is refitted, and no yᵢ enters its own result.
A group of rows is left out likewise, with its block of the hat matrix in the place of hᵢ.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh, qr
from scipy.linalg.blas import strmm

from fedsift.methods.neighbours import Array

PENALTIES = 10 ** np.arange(-2.5, 3.6, 0.5)
_ROUNDING = 1e-6  # of the trace: a smaller penalty would not outweigh float32's error
_HAT_VALUES, _LARGEST_GROUP = 2**24, (16, 1024)  # bounds on rows × the size of a block

Places = NDArray[np.int64]
Blocks = Sequence[Places]
"""For each size of group above 1, the groups × that size places of their rows."""


@dataclass(frozen=True)
class Sums:
    """Sums over rows, whose first feature is 1. Sites' sums add up to those of the pooled rows."""

    gram: Array  # D × D, Σ φφᵀ
    moments: Array  # D × C, Σ φyᵀ
    squares: float  # Σ ‖y‖²
    noise: float = 0  # the variance of any that has been added to each of the moments
    ridge: float = 0  # what has been added to the diagonal, to outweigh the noise in the matrix


@dataclass(frozen=True)
class Regression:
    root: Array  # D × k, whose square RRᵀ is the inverse of the penalised Gram matrix

    @classmethod
    def best(cls, sums: Sums, rows: float, kernels: Iterable[Array]) -> Self:
        """Choose the features' scales and the penalty, by generalised cross-validation."""
        # The first feature is taken out beforehand, as its scale would swamp the eigenvalues.
        total, centre = sums.gram[0, 0], sums.gram[0, 1:] / sums.gram[0, 0]
        gram = sums.gram[1:, 1:] - total * np.outer(centre, centre)
        moments = sums.moments[1:] - np.outer(centre, sums.moments[0])
        least, root = np.inf, np.zeros((len(gram), 0))
        for scales in kernels:
            used = np.flatnonzero(scales)
            scaled = gram[np.ix_(used, used)] * np.outer(scales[used], scales[used])
            values, vectors = eigh(scaled.astype(np.float32), driver="evd", check_finite=False)
            values, basis = values.clip(min=0), np.zeros((len(gram), len(used)))
            basis[used] = vectors * scales[used, None]
            signal = np.square(basis.T @ moments).sum(1)
            spurious = moments.shape[1] * sums.noise * np.square(basis).sum(0)
            inverses = 1 / (values + PENALTIES.clip(min=_ROUNDING * values.sum())[:, None])
            residuals = sums.squares - 2 * inverses @ (signal - spurious)
            values = values - sums.ridge
            residuals += np.square(inverses) @ (values.clip(min=0) * signal)
            errors = residuals / np.square(1 - (inverses @ values / rows).clip(0, 0.99))
            if errors.min() < least:
                least, root = errors.min(), basis * np.sqrt(inverses[errors.argmin()])
        intercept = np.append(total**-0.5, -centre @ root)
        return cls(np.vstack([intercept, np.pad(root, [(0, 0), (1, 0)])]).astype(np.float32))

    def weights(self, moments: Array) -> Array:
        return np.asarray(self.root @ (self.root.T @ moments), np.float32)

    def leverages(self, features: Array) -> Array:
        return np.asarray(np.square(features @ self.root).sum(1))

    def many_leverages(self, features: Array) -> Array:
        """Do the same in half the time or less, once the root has been made a triangle."""
        used, triangle = self._triangle
        roots = strmm(1, triangle, features.take(used, 1).T, overwrite_b=True)
        return np.asarray(np.einsum("ij,ij->j", roots, roots))

    @cached_property
    def _triangle(self) -> tuple[Places, Array]:
        """The features that count, and for them an upper triangle T with TᵀT = RRᵀ."""
        used = np.flatnonzero(self.root.any(1))
        triangle = qr(self.root[used].T, mode="r", check_finite=False)[0][: len(used)]
        return used, np.asfortranarray(np.pad(triangle, [(0, len(used) - len(triangle)), (0, 0)]))


def blocks_of(groups: Places) -> Blocks:
    """Return the `Blocks` for each row's group. A very large one is left out in parts."""
    order, largest = groups.argsort(kind="stable"), _HAT_VALUES // max(len(groups), 1)
    inside = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    starts = np.flatnonzero(inside % np.clip(largest, *_LARGEST_GROUP) == 0)
    sizes = np.diff(starts, append=len(order))
    return [order[starts[sizes == s, None] + np.arange(s)] for s in np.unique(sizes[sizes > 1])]


def with_blocks(leverages: Array, blocks: Blocks, hat: Callable[[Places], Array]) -> Array:
    """Append the blocks' entries. ``hat`` gives g × s × s of them, for the places of g groups."""
    few = (part for each in blocks for part in np.array_split(each, 1 + each.size // 2048))
    return np.concatenate([leverages, *(hat(part).ravel() for part in few)])


def left_out(fitted: Array, targets: Array, leverages: Array, blocks: Blocks = ()) -> Array:
    """Return n × C fitted values, each without its own row. One left out has leverage 0.

    Given ``blocks``, and leverages `with_blocks`, each is without its whole group.
    """
    own, rest = np.split(leverages, [len(fitted)])
    own = own.clip(max=0.999)[:, None]
    outputs = np.asarray((fitted - own * targets) / (1 - own))
    for places in blocks:
        hats, rest = np.split(rest, [places.size * (size := places.shape[1])])
        others = 1.001 * np.eye(size) - hats.reshape(-1, size, size)
        outputs[places] = targets[places] - np.linalg.solve(others, (targets - fitted)[places])
    return outputs


def solve(
    features: Array, targets: Array, penalty: float, blocks: Blocks = ()
) -> tuple[Array, Array]:
    """Return the weights and the leverages, from the rows themselves and without an intercept."""
    rows, width = features.shape
    if rows < width:
        inverse = np.linalg.inv(features @ features.T + penalty * np.eye(rows))
        weights, hat = features.T @ (inverse @ targets).astype(np.float32), -penalty * inverse
        hat[np.diag_indices(rows)] += 1
        return weights, with_blocks(hat.diagonal(), blocks, lambda p: hat[p[..., None], p[:, None]])
    inverse = np.linalg.inv(features.T @ features + penalty * np.eye(width))
    spread = features @ inverse.astype(np.float32)
    leverages = with_blocks(
        (spread * features).sum(1), blocks, lambda p: spread[p] @ features[p].mT
    )
    return spread.T @ targets, leverages


def products(predictions: Iterable[Array], targets: Array) -> Array:
    """Return the inner products of some n × C predictions, and last of their targets."""
    flat = np.stack([each.ravel() for each in (*predictions, targets)]).astype(np.float64)
    return np.asarray(flat @ flat.T)


def blend(inner: Array) -> Array:
    """Return the predictions' best weights that are not negative, from `products`.

    This is Breiman's stacking (1996). Negative weights would let two predictions that leave a row
    out in different ways cancel each other, and leave its own label.
    """
    from scipy.optimize import nnls  # slow to import

    values, vectors = eigh(inner)
    root = (vectors * np.sqrt(values.clip(min=0))).T
    return np.asarray(nnls(root[:, :-1], root[:, -1])[0])
