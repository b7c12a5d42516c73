"""Ridge regression: minimise ‖ΦW − Y‖² + Σⱼ λⱼ‖Wⱼ‖², from the Gram matrix ΦᵀΦ."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri

from fedsift.methods.neighbours import Array

_ROUNDING = 1e-7  # of the trace: the least penalty that outweighs float32's error in a Gram matrix


@dataclass(frozen=True)
class RidgeSolver:
    """The one solver. It is factored once, and then serves any targets.

    Attributes:
        root: D × k, such that root · rootᵀ = (ΦᵀΦ + Λ)⁻¹.
    """

    root: Array

    @classmethod
    def of_gram(cls, gram: Array, penalties: Array | float) -> Self:
        """Factor a D × D Gram matrix.

        Args:
            penalties: λ, for all features or for each. It is 0 for an intercept, and infinite for
                a feature that is to be left out.
        """
        each = np.broadcast_to(penalties, len(gram))
        used = np.flatnonzero(np.isfinite(each))
        system = gram[np.ix_(used, used)].astype(np.float64, copy=False)
        penalised = np.flatnonzero(each[used] > 0)
        floor = _ROUNDING * system.diagonal()[penalised].sum()
        system[penalised, penalised] += each[used][penalised].clip(min=floor)

        # The transpose is the same matrix, in the order in which LAPACK can overwrite it.
        upper = cholesky(system.T, overwrite_a=True, check_finite=False)
        inverse, _ = dtrtri(upper, overwrite_c=True)
        if len(used) == len(gram):
            return cls(inverse)
        root = np.zeros((len(gram), len(used)))
        root[used] = inverse
        return cls(root)

    def solve(self, moments: Array) -> Array:
        """Return the D × C weights W, given ΦᵀY."""
        return np.asarray(self.root @ (self.root.T @ moments))

    def leverages(self, features: Array) -> Array:
        """Return φᵀ(ΦᵀΦ + Λ)⁻¹φ for each of n × D rows: how far its target moves its own fit."""
        whitened = features @ self.root
        return np.asarray(np.einsum("ij,ij->i", whitened, whitened))

    def in_float32(self) -> "RidgeSolver":
        """Return a copy that is half the size, and twice as quick on features in float32."""
        return RidgeSolver(np.ascontiguousarray(self.root, np.float32))


def with_intercept(features: Array) -> Array:
    """Return Φ: the features, and a last column of ones."""
    return np.hstack([features, np.ones((len(features), 1), features.dtype)])


def free_intercept(width: int, penalty: float) -> Array:
    """Return the penalties for ``width`` features `with_intercept`."""
    return np.append(np.full(width - 1, max(penalty, np.finfo(float).tiny)), 0)


def solve_wide(features: Array, targets: Array, penalty: float) -> Array:
    """Return W, whose last row is a free intercept, in time linear in the number of features.

    This is the dual form, W = Φᵀ(ΦΦᵀ + λI)⁻¹Y, on centred features without the ones.
    """
    centre = features.mean(0)
    centred = features - centre
    ridge = RidgeSolver.of_gram(centred @ centred.T, max(penalty, np.finfo(float).tiny))
    dual = ridge.solve(targets - targets.mean(0))
    weights = centred.T @ dual.astype(features.dtype)
    return np.vstack([weights, targets.mean(0) - centre @ weights])
