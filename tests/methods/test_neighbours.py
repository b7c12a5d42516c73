"""The graph of nearest neighbours."""

import numpy as np
import pytest

from fedsift.methods.neighbours import neighbour_graph


def test_the_neighbour_graph_is_symmetric_with_gaussian_weights():
    weights = neighbour_graph(np.array([[0.0], [1], [5]]), 1).toarray()  # σ = (1 + 1 + 4) / 3
    near, far = np.exp(-1 / 4), np.exp(-16 / 4)
    np.testing.assert_allclose(weights, [[0, near, 0], [near, 0, far], [0, far, 0]])


@pytest.mark.parametrize("rows", [1, 2, 30])
def test_identical_rows_are_joined(rows):
    weights = neighbour_graph(np.ones((rows, 3)))
    assert set(weights.data) <= {1}
    assert (weights.sum(1) >= min(10, rows - 1)).all()
