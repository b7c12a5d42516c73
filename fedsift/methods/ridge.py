"""Ridge regression, from sums that add up over sites.

With n × D features Φ, n × C targets Y, and a diagonal Λ with a penalty λⱼ for each feature,
W = (ΦᵀΦ + Λ)⁻¹ΦᵀY minimises ‖ΦW − Y‖² + Σⱼ λⱼ‖Wⱼ‖². ΦᵀΦ is called the Gram matrix.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri

from fedsift.core.arrays import FloatArray

# As a share of a Gram matrix's trace, the smallest penalty that outweighs float32's error in it.
_MIN_RELATIVE_PENALTY = 1e-7


@dataclass(frozen=True)
class RidgeSolver:
    """A factored ridge system, which serves any targets.

    Attributes:
        root: D × k, such that root · rootᵀ = (ΦᵀΦ + Λ)⁻¹.
    """

    root: FloatArray

    @classmethod
    def of_gram(cls, gram: FloatArray, penalties: FloatArray | float) -> Self:
        """Factor ΦᵀΦ + Λ.

        Args:
            gram: D × D, ΦᵀΦ.
            penalties: λ, for all features or for each. It is 0 for an intercept, and infinite for
                a feature that is to be left out.
        """
        feature_penalties = np.broadcast_to(penalties, len(gram))
        used = np.flatnonzero(np.isfinite(feature_penalties))
        used_penalties = feature_penalties[used]
        system = gram[np.ix_(used, used)].astype(np.float64, copy=False)

        penalised = np.flatnonzero(used_penalties > 0)
        min_penalty = _MIN_RELATIVE_PENALTY * system.diagonal()[penalised].sum()
        system[penalised, penalised] += used_penalties[penalised].clip(min=min_penalty)

        # The transpose is the same matrix, in the order in which LAPACK can overwrite it.
        upper = cholesky(system.T, overwrite_a=True, check_finite=False)
        inverse, _ = dtrtri(upper, overwrite_c=True)
        if len(used) == len(gram):
            return cls(inverse)
        root = np.zeros((len(gram), len(used)))
        root[used] = inverse
        return cls(root)

    def solve(self, moments: FloatArray) -> FloatArray:
        """Return the D × C weights W, given ΦᵀY."""
        return np.asarray(self.root @ (self.root.T @ moments))

    def leverages(self, features: FloatArray) -> FloatArray:
        """Return φᵀ(ΦᵀΦ + Λ)⁻¹φ for each of n × D rows: how far its target moves its own fit."""
        whitened = features @ self.root
        return np.asarray(np.einsum("ij,ij->i", whitened, whitened))

    def in_float32(self) -> "RidgeSolver":
        """Return a copy that is half the size, and twice as quick on features in float32."""
        return RidgeSolver(np.ascontiguousarray(self.root, np.float32))


def with_intercept(features: FloatArray) -> FloatArray:
    """Return Φ: the features, and a last column of ones."""
    return np.hstack([features, np.ones((len(features), 1), features.dtype)])


def free_intercept(width: int, penalty: float) -> FloatArray:
    """Return the penalties of a Φ with ``width`` columns, whose last, the intercept, has none."""
    return np.append(np.full(width - 1, max(penalty, np.finfo(float).tiny)), 0)


def solve_wide(features: FloatArray, targets: FloatArray, penalty: float) -> FloatArray:
    """Return the (d + 1) × C weights for n × d features, in time linear in d.

    The last row is an intercept, which has no penalty.

    This is the dual form, W = Φᵀ(ΦΦᵀ + λI)⁻¹Y, on centred features without the ones.
    """
    centre = features.mean(0)
    centred = features - centre
    ridge = RidgeSolver.of_gram(centred @ centred.T, max(penalty, np.finfo(float).tiny))
    mean_target = targets.mean(0)
    dual = ridge.solve(targets - mean_target)
    weights = centred.T @ dual.astype(features.dtype)
    intercept = mean_target - centre @ weights
    return np.vstack([weights, intercept])
