"""Regularised logistic regression on noisy labels, in a few sums over the sites.

It minimises −Σᵢ log Σ_y softmax(Wᵀxᵢ + b)_y · Lᵢ(y) + λ‖W‖² / 2, where Lᵢ(y) is the probability of
row i's label were its class y. That is the forward correction of Patrini et al. (CVPR 2017).

Each step is one of L-BFGS (Nocedal, 1980). Few are needed, because the first guess at the Hessian
is the rows' Gram matrix, which the judge has already summed. λ follows MacKay's (1992) rule for the
evidence: the number of well-determined weights, over their squared length.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fedsift.methods.neighbours import Array

_FIRST_PENALTY = 1.0  # for rows of length 1
_MAX_PENALTY_CHANGE = 4  # in one step, as the weights of the first steps are far from the best


class LossSums(NamedTuple):
    """Sums over rows, with rᵢ the loss's gradient in row i's logits.

    Attributes:
        gradient: d × C, Σ xᵢrᵢᵀ.
        bias_gradient: C, Σ rᵢ.
        squares: C, Σ rᵢ², which measures each class's curvature.
        rows: The sum of the rows' weights.
    """

    loss: float
    gradient: Array
    bias_gradient: Array
    squares: Array
    rows: float


def loss_sums(inputs: Array, logits: Array, likelihoods: Array) -> LossSums:
    """Return those of n × d inputs, whose n × C ``likelihoods`` add up to each row's weight."""
    weights = likelihoods.sum(1, keepdims=True)
    probabilities = softmax(logits.astype(np.float64), axis=1)
    joint = probabilities * likelihoods / weights.clip(min=1e-30) + 1e-30
    of_label = joint.sum(1, keepdims=True)
    residuals = weights * (probabilities - joint / of_label)
    return LossSums(
        loss=float(-(weights * np.log(of_label)).sum()),
        gradient=inputs.T @ residuals.astype(inputs.dtype),
        bias_gradient=residuals.sum(0),
        squares=(np.square(residuals) / weights.clip(min=1)).sum(0),
        rows=float(weights.sum()),
    )


@dataclass(frozen=True)
class _Point:
    """Parameters that have been tried, and the sums there, without the penalty."""

    parameters: Array
    gradient: Array
    loss: float
    curvature: Array  # C
    rows: float


class LogisticFit:
    """The server's side. Send `weights` and `bias`, and give the summed answer to `step`.

    Inside, rows are centred and of length 1, and the bias is the first row of the parameters.

    Args:
        mean: d, the mean row.
        variances: d, those of the columns.
        gram_columns: The k columns whose Gram matrix is known. The others count as uncorrelated.
        gram: k × k, of those columns, centred and scaled.
        rows: How many it is a sum over.
        class_shares: C, the probabilities to start from.
    """

    def __init__(
        self,
        mean: Array,
        variances: Array,
        gram_columns: NDArray[np.intp],
        gram: Array,
        rows: int,
        class_shares: Array,
    ) -> None:
        self._mean = mean.astype(np.float64)
        self._length = float(np.sqrt(variances.sum())) or 1.0
        self._gram_rows = 1 + gram_columns
        gram_eigenvalues, self._gram_vectors = np.linalg.eigh(gram)
        self._eigenvalues = np.append(rows, rows * variances / self._length**2)
        self._eigenvalues[self._gram_rows] = gram_eigenvalues.clip(min=0)

        self._parameters: Array = np.zeros((1 + len(mean), len(class_shares)))
        self._parameters[0] = np.log(class_shares)
        self._penalty = _FIRST_PENALTY
        self._best: _Point | None = None
        self._last_step = np.inf  # its size, in logits
        self._pairs: list[tuple[Array, Array]] = []  # changes of the parameters and the gradient

    @property
    def weights(self) -> Array:
        """d × C, for rows as they are."""
        return np.asarray(self._parameters[1:] / self._length)

    @property
    def bias(self) -> Array:
        return np.asarray(self.mean_logits - self._mean @ self.weights)

    @property
    def mean_logits(self) -> Array:
        """C, those of the mean row."""
        return np.asarray(self._parameters[0])

    def step(self, sums: LossSums) -> None:
        """Move on from the sums at the present weights."""
        classes = self._parameters.shape[1]
        centred = (sums.gradient - np.outer(self._mean, sums.bias_gradient)) / self._length
        gradient = np.vstack([sums.bias_gradient, centred])
        gradient -= gradient.mean(1, keepdims=True)  # a softmax ignores this part of the jitter
        curvature = (sums.squares + 1 / classes) / max(sums.rows, 1) * classes / (classes - 1)
        point = _Point(self._parameters, gradient, sums.loss, curvature, sums.rows)

        best = self._best
        max_step = 2 * self._last_step
        if best and np.isclose(best.rows, point.rows):  # other rows would have another loss
            self._pairs.append((point.parameters - best.parameters, point.gradient - best.gradient))
            if self._objective(point) > self._objective(best):
                point = best
                max_step = self._last_step / 2
        self._best = point

        self._update_penalty(point)
        # Near the best weights, jitter is all that the pairs show. It must not cause a leap.
        direction = self._direction(point)
        size = self._size_in_logits(direction)
        self._last_step = min(size, max_step)
        self._parameters = point.parameters - direction * self._last_step / max(size, 1e-30)

    def _size_in_logits(self, step: Array) -> float:
        """Return the length of the change that a step makes to all rows' logits."""
        return float(np.sqrt(self._eigenvalues @ np.square(self._rotated(step)).sum(1)))

    def _rotated(self, parameters: Array) -> Array:
        """Return parameters in the basis of the Gram matrix's eigenvectors."""
        rotated = parameters.copy()
        rotated[self._gram_rows] = self._gram_vectors.T @ parameters[self._gram_rows]
        return rotated

    def _objective(self, point: _Point) -> float:
        return point.loss + self._penalty * float(np.square(point.parameters[1:]).sum()) / 2

    def _penalty_gradient(self, parameters: Array) -> Array:
        gradient = self._penalty * parameters
        gradient[0] = 0
        return gradient

    def _update_penalty(self, point: _Point) -> None:
        squared_length = float(np.square(point.parameters[1:]).sum())
        if not squared_length:
            return
        curvatures = self._eigenvalues[1:, None] * point.curvature
        by_class = (curvatures / (curvatures + self._penalty)).sum(0).clip(max=point.rows)
        wanted = (len(by_class) - 1) * by_class.mean() / squared_length  # a softmax has C − 1 free
        limits = self._penalty / _MAX_PENALTY_CHANGE, self._penalty * _MAX_PENALTY_CHANGE
        self._penalty = float(np.clip(wanted, *limits))

    def _preconditioned(self, gradient: Array, curvature: Array) -> Array:
        """Apply (curvature · Gram + λI)⁻¹, class by class."""
        diagonal = curvature * self._eigenvalues[:, None] + self._penalty
        solved = self._rotated(gradient) / diagonal
        solved[self._gram_rows] = self._gram_vectors @ solved[self._gram_rows]
        return np.asarray(solved - solved.mean(1, keepdims=True))

    def _direction(self, point: _Point) -> Array:
        """Return the inverse Hessian times the gradient, by L-BFGS's two loops."""
        pairs = [(step, change + self._penalty_gradient(step)) for step, change in self._pairs]
        pairs = [(step, change) for step, change in pairs if np.vdot(step, change) > 0]

        direction: Array = point.gradient + self._penalty_gradient(point.parameters)
        amounts = []
        for step, change in reversed(pairs):
            amounts.append(np.vdot(step, direction) / np.vdot(step, change))
            direction = direction - amounts[-1] * change

        direction = self._preconditioned(direction, point.curvature)
        if pairs:
            step, change = pairs[-1]
            guessed_step = self._preconditioned(change, point.curvature)
            direction *= np.vdot(step, change) / np.vdot(guessed_step, change)

        for (step, change), amount in zip(pairs, reversed(amounts), strict=True):
            direction += step * (amount - np.vdot(change, direction) / np.vdot(step, change))
        return direction
