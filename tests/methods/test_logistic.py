"""Logistic regression from summed gradients, with and without a noise matrix."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fedsift.methods.logistic import LogisticFit, loss_sums


def drawn(rows, shares):
    """Return correlated rows far from 0, and labels that follow a logistic model."""
    rng = np.random.default_rng(0)
    inputs = 5 + rng.normal(size=(rows, 6)) @ rng.normal(size=(6, 6))
    logits = (inputs - 5) @ rng.normal(size=(6, len(shares))) / 3 + np.log(shares)
    chances = softmax(logits, axis=1)
    return inputs, chances, (chances.cumsum(1) < rng.random((rows, 1))).sum(1)


def fitted(inputs, likelihoods, steps):
    variances = inputs.var(0)
    scaled = (inputs - inputs.mean(0)) / np.sqrt(variances.sum())
    shares = likelihoods.sum(0) / likelihoods.sum()
    fit = LogisticFit(
        inputs.mean(0), variances, np.arange(6), scaled.T @ scaled, len(inputs), shares
    )
    for _ in range(steps):
        fit.step(loss_sums(inputs, inputs @ fit.weights + fit.bias, likelihoods))
    return softmax(inputs @ fit.weights + fit.bias, axis=1)


def test_the_gradient_is_that_of_the_loss():
    rng = np.random.default_rng(0)
    inputs, likelihoods, weights = rng.normal(size=(20, 4)), rng.random((20, 3)), rng.random((4, 3))
    likelihoods[0] = 0  # a row without a label
    steps = 1e-6 * np.eye(12).reshape(12, 4, 3)
    here = loss_sums(inputs, inputs @ weights, likelihoods)
    slow = [loss_sums(inputs, inputs @ (weights + s), likelihoods).loss - here.loss for s in steps]
    np.testing.assert_allclose(here.gradient.ravel(), np.array(slow) / 1e-6, atol=1e-3)


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.95, 0.05), (0.6, 0.3, 0.07, 0.03)], ids=str)
def test_eight_steps_come_as_close_as_scikit_learn(shares):
    inputs, _, labels = drawn(3000, shares)
    expected = LogisticRegression(max_iter=1000).fit(inputs, labels).predict_proba(inputs)
    found = fitted(inputs, np.eye(len(shares))[labels], steps=8)
    assert log_loss(labels, found) < log_loss(labels, expected) + 0.005


def test_the_noise_matrix_takes_the_flips_out_of_the_probabilities():
    inputs, chances, truth = drawn(20_000, (0.8, 0.2))
    labels = truth ^ (np.random.default_rng(1).random(20_000) < 0.25)
    through_matrix = fitted(inputs, np.array([[0.75, 0.25], [0.25, 0.75]])[labels], steps=8)
    as_given = fitted(inputs, np.eye(2)[labels], steps=8)
    assert np.abs(through_matrix - chances).mean() < 0.02 < 0.1 < np.abs(as_given - chances).mean()
