"""The nearest-neighbour graph of some rows, and linear systems in its Laplacian."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import threadpool_limits

from fedsift.core.arrays import FloatArray

_MIN_WEIGHT = 1e-6  # keeps an outlier attached, and the Laplacian well conditioned


def neighbour_graph(rows: FloatArray, neighbours: int = 10) -> sparse.csr_array:
    """Return the symmetric n × n weights that join each of n × d rows to its nearest ones.

    An edge weighs exp(−distance² / σ²), where σ is the mean distance to the last neighbour.
    """
    from sklearn.neighbors import kneighbors_graph  # slow to import

    row_count = len(rows)
    if row_count < 2:
        return sparse.csr_array((row_count, row_count))
    with threadpool_limits(1):  # threads would break ties in another order
        graph = kneighbors_graph(rows, min(neighbours, row_count - 1), mode="distance")
    distances = graph.data.astype(np.float64)
    last_distances = distances.reshape(row_count, -1).max(1)
    sigma = last_distances.mean() or 1.0
    graph.data = np.exp(-((distances / sigma) ** 2)).clip(min=_MIN_WEIGHT)
    return sparse.csr_array(graph.maximum(graph.T))


def laplacian(weights: sparse.csr_array) -> sparse.csr_array:
    """Return a graph's Laplacian: the diagonal matrix of its degrees, less its weights."""
    return sparse.csr_array(sparse.diags_array(weights.sum(1)) - weights)


def conjugate_gradients(
    matrix: sparse.csr_array,
    right_side: FloatArray,
    tolerance: float,
    guess: FloatArray | None = None,
) -> FloatArray:
    """Solve a positive definite system for all columns of its right side at once.

    Args:
        matrix: n × n.
        right_side: n × k.
        tolerance: The relative residual at which to stop, with the matrix scaled to unit diagonal.
        guess: n × k, a solution to start from.

    Raises:
        FloatingPointError: If the solver does not converge.
    """
    scale = matrix.diagonal()[:, None] ** -0.5
    scaled_matrix = sparse.csr_array(matrix * scale * scale.T)

    # SciPy solves for one vector, so the k columns are flattened into one.
    def multiply(flat: FloatArray) -> FloatArray:
        return np.asarray(scaled_matrix @ flat.reshape(right_side.shape)).ravel()

    operator = LinearOperator((right_side.size, right_side.size), multiply, dtype=right_side.dtype)
    start = None if guess is None else (guess / scale).ravel()
    solution, unfinished = cg(operator, (right_side * scale).ravel(), start, rtol=tolerance)
    if unfinished:
        raise FloatingPointError("conjugate gradients did not converge")
    return np.asarray(solution.reshape(right_side.shape) * scale)
