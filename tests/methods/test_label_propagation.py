"""Label propagation, against its closed forms."""

import numpy as np
import pytest
from scipy import sparse

from fedsift.methods.label_propagation import balance_classes, propagate, weight_by_certainty
from fedsift.methods.neighbours import neighbour_graph

SOLVERS = ["direct", "iterative"]


def path(nodes):
    return sparse.csr_array(sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(nodes, nodes)))


def problem(seed):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(2, size=(200, 3))  # outliers hang on by tiny weights
    return neighbour_graph(rows, 5), np.eye(4)[np.arange(200) % 4] * (np.arange(200) < 12)[:, None]


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_walk_on_a_path_is_the_gamblers_ruin(solver):
    labels = np.zeros((1001, 2))
    labels[0, 0] = labels[-1, 1] = 1
    far = np.linspace(0, 1, 1001)
    np.testing.assert_allclose(
        propagate(path(1001), labels, solver), np.c_[1 - far, far], atol=1e-9
    )


@pytest.mark.parametrize("seed", range(5))
def test_both_solvers_give_the_papers_formula(seed):
    weights, labels = problem(seed)
    steps = weights.toarray() / weights.sum(1)[:, None]
    obvious = np.linalg.solve(np.eye(188) - steps[12:, 12:], steps[12:, :12] @ labels[:12])
    for solver in SOLVERS:
        scores = propagate(weights, labels, solver)
        np.testing.assert_allclose(scores, np.vstack([labels[:12], obvious]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("solver", SOLVERS)
def test_components_without_a_label_have_no_evidence_until_a_model_is_linked(solver):
    weights = sparse.csr_array(sparse.block_diag([path(2), path(3), [[0]]]))
    labels = np.zeros((6, 2))
    labels[0, 0] = 1
    assert propagate(weights, labels, solver).tolist() == [[1, 0]] * 2 + [[0, 0]] * 4
    scores = propagate(weights, labels, solver, np.ones(6), np.tile([0.2, 0.8], (6, 1)))
    np.testing.assert_allclose(scores, [[1, 0], [0.6, 0.4]] + [[0.2, 0.8]] * 4)


def test_certainty_runs_from_one_hot_to_uniform():
    shares = np.array([[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.25] * 4, [0] * 4])
    np.testing.assert_allclose(weight_by_certainty(shares).sum(1), [1, 0.5, 0, 0], atol=1e-12)


def test_balancing_evens_the_classes_but_leaves_a_faint_one_faint():
    soft = np.array([[6, 0, 0, 0], [3, 2.9, 0.1, 0]])
    np.testing.assert_allclose(balance_classes(soft).sum(0), [3, 3, 0.2, 0])
    assert not balance_classes(np.zeros((2, 3))).any()
