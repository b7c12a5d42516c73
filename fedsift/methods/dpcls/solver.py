"""DPCLS (Jia, Yang and Dong, NeurIPS 2023): learning from candidate sets.

    min ‖P − F‖² + λ‖W‖² + α‖D ⊙ FFᵀ‖₁ + β tr(DLDᵀ)

F (``confidences``) shares each row among its candidates, and P is a ridge regression's fit to
it. D is a dissimilarity: 1 between rows whose sets are disjoint, and spread from there along the
neighbour graph, whose Laplacian is L. An augmented Lagrangian keeps A, a copy of D that meets the
bounds, with multipliers Φ and a penalty μ.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import lu_factor, lu_solve

from fedsift.methods.label_propagation import as_shares
from fedsift.methods.neighbours import Array, laplacian

Kernel = Literal["rbf", "linear"]
Candidates = NDArray[np.bool_]

MAX_EXACT_ROWS = 3000  # the time grows with the cube
MAX_PASSES = 300
CONVERGED = 1e-5


def penalty(passes: int) -> float:
    """Return μ after this many passes."""
    return float(min(1e-4 * 1.1 ** min(passes, 400), 1e10))


def project(points: Array, candidates: Candidates) -> Array:
    """Return the nearest rows that are non-negative, sum to 1 and are 0 off the candidates."""
    masked = np.where(candidates, points, -np.inf)
    falling = -np.sort(-masked, axis=1)
    shifts = (falling.cumsum(1) - 1) / np.arange(1, points.shape[1] + 1, dtype=points.dtype)
    return np.asarray((masked - shifts.max(1, keepdims=True)).clip(min=0))


def disjoint(first: Candidates, second: Candidates) -> NDArray[np.bool_]:
    """Mark the pairs of sets that share no class, and so surely differ."""
    return np.asarray(first.astype(np.float32) @ second.T.astype(np.float32) == 0)


class KernelRidge:
    """Kernel ridge regression with an intercept. The system is factored once."""

    def __init__(self, rows: Array, kernel: Kernel = "rbf", ridge: float = 0.05) -> None:
        self._rows = rows.astype(np.float64)
        self._kernel = kernel
        count = len(rows)
        self._width = np.sqrt(self._distances(rows)).sum() / max(1, count * (count - 1)) or 1.0
        self._gram = self._similarities(rows)
        self._factors = lu_factor(self._gram - self._gram.mean(0) + ridge * np.eye(count))

    def predict(self, targets: Array, rows: Array | None = None) -> Array:
        """Fit to n × C targets. Return the scores of other rows, or of the training rows."""
        lu, pivots = self._factors  # SciPy writes to the pivots, which joblib may map read-only
        weights = lu_solve((lu, pivots.copy()), targets - targets.mean(0), check_finite=False)
        fitted = self._gram @ weights
        scores = fitted if rows is None else self._similarities(rows) @ weights
        return np.asarray(scores + (targets - fitted).mean(0))

    def _distances(self, rows: Array) -> Array:
        centre = self._rows.mean(0)  # a common offset would swamp the differences
        own, other = self._rows - centre, rows - centre
        squares = (other**2).sum(1)[:, None] + (own**2).sum(1) - 2 * other @ own.T
        return np.asarray(squares.clip(min=0))

    def _similarities(self, rows: Array) -> Array:
        if self._kernel == "linear":
            return np.asarray(rows @ self._rows.T)
        return np.asarray(np.exp(-self._distances(rows) / (2 * self._width**2)))


def disambiguate(
    candidates: Candidates,
    regress: Callable[[Array], Array],
    weights: sparse.csr_array,
    alpha: float = 0.01,
    beta: float = 0.001,
) -> Array:
    """Run the alternating solver, with D over all pairs of rows. Return F.

    ``regress`` takes F to P, and ``weights`` is the neighbour graph.
    """
    count = len(candidates)
    if count > MAX_EXACT_ROWS:
        raise ValueError(
            f"The exact solver takes at most {MAX_EXACT_ROWS:,} rows, not {count:,}. "
            "SetDissimilarity grows with rows × candidate sets instead."
        )
    stiffness, modes = (a.astype(np.float32) for a in np.linalg.eigh(laplacian(weights).toarray()))
    known = disjoint(candidates, candidates).astype(np.float32)
    confidences = as_shares(candidates.astype(np.float32))
    bounded, multipliers = np.zeros((2, count, count), np.float32)
    for passes in range(MAX_PASSES):
        mu = penalty(passes)
        fitted = regress(confidences).astype(np.float32)
        push = (bounded + bounded.T) * (alpha / 2)
        for _ in range(5):
            confidences = (confidences + project(fitted - push @ confidences, candidates)) / 2
        damped = modes / np.sqrt(2 * beta * stiffness.clip(min=0) + mu)
        smooth = (mu * bounded - multipliers) @ (damped @ damped.T)
        bounded = smooth + (multipliers - alpha * confidences @ confidences.T) / mu
        bounded = bounded.clip(known, 1)
        multipliers += mu * (smooth - bounded)
        if np.abs(smooth - bounded).max() < CONVERGED:
            break
    return confidences
