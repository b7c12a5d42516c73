"""Ridge regression with a free intercept, from sums over rows or from the rows themselves."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fedsift.methods.neighbours import Array

_ROUNDING = 1e-7  # of the trace: the least penalty that outweighs float32's error in a Gram matrix


def with_intercept(features: Array) -> Array:
    """Return Φ: the features, and a last column of ones."""
    return np.hstack([features, np.ones((len(features), 1), features.dtype)])


class RidgeSolver:
    """Solves min ‖ΦW − F‖² + λ‖W‖² for any F, given ΦᵀΦ. The matrix is factored once."""

    def __init__(self, gram: Array, penalty: float) -> None:
        system = gram.astype(np.float64)
        penalised = np.arange(len(gram) - 1)
        system[penalised, penalised] += max(penalty, _ROUNDING * system[:-1, :-1].trace())
        self._factor = cho_factor(system, overwrite_a=True)

    def solve(self, moments: Array) -> Array:
        """Take ΦᵀF. Return W, whose last row is the intercept."""
        return np.asarray(cho_solve(self._factor, moments, check_finite=False))


def solve_wide(features: Array, targets: Array, penalty: float) -> Array:
    """Return the same W from the features, without the ones, in time linear in their number."""
    centre = features.mean(0)
    centred = features - centre
    kernel = (centred @ centred.T).astype(np.float64)
    kernel += max(penalty, _ROUNDING * kernel.trace()) * np.eye(len(kernel))
    dual = cho_solve(cho_factor(kernel), targets - targets.mean(0))
    weights = centred.T @ dual.astype(features.dtype)
    return np.vstack([weights, targets.mean(0) - centre @ weights])
