"""The nearest-neighbour graph of some rows, and linear systems in its Laplacian."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import threadpool_limits

Array = NDArray[np.floating[Any]]

LEAST_WEIGHT = 1e-6  # keeps an outlier attached, and the Laplacian well conditioned


def neighbour_graph(rows: Array, neighbours: int = 10) -> sparse.csr_array:
    """Join each row to its nearest ones, both ways, with weight exp(−distance² / σ²).

    σ is the mean distance to the last neighbour.
    """
    from sklearn.neighbors import kneighbors_graph  # slow to import

    if len(rows) < 2:
        return sparse.csr_array((len(rows), len(rows)))
    with threadpool_limits(1):  # threads would break ties in another order
        graph = kneighbors_graph(rows, min(neighbours, len(rows) - 1), mode="distance")
    distances = graph.data.astype(np.float64)
    width = distances.reshape(len(rows), -1).max(1).mean() or 1.0
    graph.data = np.exp(-((distances / width) ** 2)).clip(min=LEAST_WEIGHT)
    return sparse.csr_array(graph.maximum(graph.T))


def laplacian(weights: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(sparse.diags_array(weights.sum(1)) - weights)


def conjugate_gradients(
    matrix: sparse.csr_array, right: Array, tolerance: float, guess: Array | None = None
) -> Array:
    """Solve a positive definite system for all columns of ``right`` at once.

    It is scaled to a unit diagonal, and solved to a relative residual of ``tolerance``.
    """
    scale = matrix.diagonal()[:, None] ** -0.5
    scaled = sparse.csr_array(matrix * scale * scale.T)
    columns = LinearOperator(
        (right.size, right.size),
        lambda flat: (scaled @ flat.reshape(right.shape)).ravel(),
        dtype=right.dtype,
    )
    start = None if guess is None else (guess / scale).ravel()
    solution, unfinished = cg(columns, (right * scale).ravel(), start, rtol=tolerance)
    if unfinished:
        raise FloatingPointError("conjugate gradients did not converge")
    return np.asarray(solution.reshape(right.shape) * scale)
