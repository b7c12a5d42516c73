"""Regularised logistic regression on noisy labels, in a few sums over the sites.

It minimises −Σᵢ log Σ_y softmax(Wᵀxᵢ + b)_y · Lᵢ(y) + λ‖W‖² / 2, where Lᵢ(y) is the probability of
row i's label were its class y. That is the forward correction of Patrini et al. (CVPR 2017).

Each step is one of L-BFGS (Nocedal, 1980). Few are needed, because the first guess at the Hessian
is the rows' Gram matrix, which the audit has already summed. λ follows MacKay's (1992) rule for the
evidence: the number of well-determined weights, over their squared length.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fedsift.core.arrays import FloatArray

_FIRST_PENALTY = 1.0  # for rows of length 1
_MAX_PENALTY_CHANGE = 4  # in one step, as the weights of the first steps are far from the best


class LossSums(NamedTuple):
    """Sums over rows, with rᵢ the loss's gradient in row i's logits.

    Attributes:
        loss: The summed loss, without the penalty.
        gradient: d × C, Σ xᵢrᵢᵀ.
        bias_gradient: C, Σ rᵢ.
        squares: C, Σ rᵢ², which measures each class's curvature.
        rows: The sum of the rows' weights.
    """

    loss: float
    gradient: FloatArray
    bias_gradient: FloatArray
    squares: FloatArray
    rows: float


def loss_sums(inputs: FloatArray, logits: FloatArray, likelihoods: FloatArray) -> LossSums:
    """Sum the loss and its gradient over a site's rows.

    Args:
        inputs: n × d, the xᵢ.
        logits: n × C, Wᵀxᵢ + b.
        likelihoods: n × C, the Lᵢ(y), scaled so that each row's add up to its weight.
    """
    weights = likelihoods.sum(1, keepdims=True)
    probabilities = softmax(logits.astype(np.float64), axis=1)
    joint = probabilities * likelihoods / weights.clip(min=1e-30) + 1e-30
    label_probabilities = joint.sum(1, keepdims=True)
    residuals = weights * (probabilities - joint / label_probabilities)
    return LossSums(
        loss=float(-(weights * np.log(label_probabilities)).sum()),
        gradient=inputs.T @ residuals.astype(inputs.dtype),
        bias_gradient=residuals.sum(0),
        squares=(np.square(residuals) / weights.clip(min=1)).sum(0),
        rows=float(weights.sum()),
    )


@dataclass(frozen=True)
class _Point:
    """Parameters that have been tried, and the sums there, without the penalty."""

    parameters: FloatArray
    gradient: FloatArray
    loss: float
    curvature: FloatArray  # C
    rows: float


class LogisticFit:
    """The server's side of the fit. It sends `weights` and `bias`, and `step` takes the sums.

    Inside, rows are centred and of length 1, and the bias is the first row of the parameters.

    Args:
        mean: d, the mean row.
        variances: d, the columns' variances.
        gram_columns: The k columns whose Gram matrix is known. The others count as uncorrelated.
        gram: k × k, of those columns, centred and scaled.
        rows: The number of rows that ``gram`` is a sum over.
        class_shares: C, the probabilities to start from.
    """

    def __init__(
        self,
        mean: FloatArray,
        variances: FloatArray,
        gram_columns: NDArray[np.intp],
        gram: FloatArray,
        rows: int,
        class_shares: FloatArray,
    ) -> None:
        self._mean = mean.astype(np.float64)
        self._row_length = float(np.sqrt(variances.sum())) or 1.0
        self._gram_indices = 1 + gram_columns
        gram_eigenvalues, self._gram_vectors = np.linalg.eigh(gram)
        self._eigenvalues = np.append(rows, rows * variances / self._row_length**2)
        self._eigenvalues[self._gram_indices] = gram_eigenvalues.clip(min=0)

        self._parameters: FloatArray = np.zeros((1 + len(mean), len(class_shares)))
        self._parameters[0] = np.log(class_shares)
        self._penalty = _FIRST_PENALTY
        self._best: _Point | None = None
        self._last_step_size = np.inf  # its size, in logits
        self._pairs: list[
            tuple[FloatArray, FloatArray]
        ] = []  # changes of the parameters and the gradient

    @property
    def weights(self) -> FloatArray:
        """The d × C weights W, for rows that are neither centred nor scaled."""
        return np.asarray(self._parameters[1:] / self._row_length)

    @property
    def bias(self) -> FloatArray:
        """The C biases b that go with `weights`."""
        return np.asarray(self.mean_logits - self._mean @ self.weights)

    @property
    def mean_logits(self) -> FloatArray:
        """The C logits of the mean row."""
        return np.asarray(self._parameters[0])

    def step(self, sums: LossSums) -> None:
        """Take one step, given all sites' sums at the current weights.

        If the last step has made the objective worse, go back, and take one half as long at most.
        """
        point = self._current_point(sums)
        best = self._best
        max_step = 2 * self._last_step_size
        if best and np.isclose(best.rows, point.rows):  # other rows would have another loss
            self._pairs.append((point.parameters - best.parameters, point.gradient - best.gradient))
            if self._objective(point) > self._objective(best):
                point = best
                max_step = self._last_step_size / 2
        self._best = point

        self._update_penalty(point)
        # Near the best weights, jitter is all that the pairs show. It must not cause a leap.
        direction = self._direction(point)
        size = self._size_in_logits(direction)
        self._last_step_size = min(size, max_step)
        self._parameters = point.parameters - direction * self._last_step_size / max(size, 1e-30)

    def _current_point(self, sums: LossSums) -> _Point:
        """Convert the sites' sums to those of centred rows of length 1."""
        classes = self._parameters.shape[1]
        centred = (sums.gradient - np.outer(self._mean, sums.bias_gradient)) / self._row_length
        gradient = np.vstack([sums.bias_gradient, centred])
        gradient -= gradient.mean(1, keepdims=True)  # a softmax ignores this part of the jitter
        curvature = (sums.squares + 1 / classes) / max(sums.rows, 1) * classes / (classes - 1)
        return _Point(self._parameters, gradient, sums.loss, curvature, sums.rows)

    def _size_in_logits(self, step: FloatArray) -> float:
        """Return the length of the change that a step makes to all rows' logits."""
        return float(np.sqrt(self._eigenvalues @ np.square(self._rotated(step)).sum(1)))

    def _rotated(self, parameters: FloatArray) -> FloatArray:
        """Return parameters in the basis of the Gram matrix's eigenvectors."""
        rotated = parameters.copy()
        rotated[self._gram_indices] = self._gram_vectors.T @ parameters[self._gram_indices]
        return rotated

    def _objective(self, point: _Point) -> float:
        """Return the loss plus λ‖W‖² / 2."""
        return point.loss + self._penalty * float(np.square(point.parameters[1:]).sum()) / 2

    def _penalty_gradient(self, parameters: FloatArray) -> FloatArray:
        gradient = self._penalty * parameters
        gradient[0] = 0  # the bias has no penalty
        return gradient

    def _update_penalty(self, point: _Point) -> None:
        """Move λ towards MacKay's: the number of well-determined weights, over ‖W‖²."""
        squared_length = float(np.square(point.parameters[1:]).sum())
        if not squared_length:
            return
        curvatures = self._eigenvalues[1:, None] * point.curvature
        determined = (curvatures / (curvatures + self._penalty)).sum(0).clip(max=point.rows)
        free_classes = len(determined) - 1  # as a softmax ignores a shift of all logits
        target = free_classes * determined.mean() / squared_length
        minimum = self._penalty / _MAX_PENALTY_CHANGE
        maximum = self._penalty * _MAX_PENALTY_CHANGE
        self._penalty = float(np.clip(target, minimum, maximum))

    def _preconditioned(self, gradient: FloatArray, curvature: FloatArray) -> FloatArray:
        """Apply (curvature · Gram + λI)⁻¹, class by class."""
        diagonal = curvature * self._eigenvalues[:, None] + self._penalty
        solved = self._rotated(gradient) / diagonal
        solved[self._gram_indices] = self._gram_vectors @ solved[self._gram_indices]
        return np.asarray(solved - solved.mean(1, keepdims=True))

    def _direction(self, point: _Point) -> FloatArray:
        """Return the inverse Hessian times the gradient, by L-BFGS's two loops."""
        pairs = []
        for step, loss_change in self._pairs:
            change = loss_change + self._penalty_gradient(step)
            if np.vdot(step, change) > 0:  # L-BFGS needs a positive curvature
                pairs.append((step, change))

        direction: FloatArray = point.gradient + self._penalty_gradient(point.parameters)
        amounts = []
        for step, change in reversed(pairs):
            amount = np.vdot(step, direction) / np.vdot(step, change)
            amounts.append(amount)
            direction = direction - amount * change

        direction = self._preconditioned(direction, point.curvature)
        if pairs:
            step, change = pairs[-1]
            guessed_step = self._preconditioned(change, point.curvature)
            direction *= np.vdot(step, change) / np.vdot(guessed_step, change)

        for (step, change), amount in zip(pairs, reversed(amounts), strict=True):
            direction += step * (amount - np.vdot(change, direction) / np.vdot(step, change))
        return direction
