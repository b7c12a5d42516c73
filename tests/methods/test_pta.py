"""PTA's diffusion of labels, and its loss."""

import numpy as np
import pytest
import torch

from fedsift.methods.neighbours import neighbour_graph
from fedsift.methods.pta import Diffusion, adaptive_loss, weight_exponent

WEIGHTS = neighbour_graph(np.random.default_rng(0).normal(size=(30, 2)), 3)
LOOPED = WEIGHTS.toarray() + np.eye(30)
NORMALISED = LOOPED / np.sqrt(np.outer(LOOPED.sum(1), LOOPED.sum(1)))
START = np.eye(30, 3)


def test_diffusion_tends_to_personalised_pagerank():
    limit = 0.1 * np.linalg.solve(np.eye(30) - 0.9 * NORMALISED, START)
    np.testing.assert_allclose(Diffusion(WEIGHTS).run(START, 300), limit, atol=1e-10)


def test_labelled_rows_are_reset_in_each_step():
    values = START
    for _ in range(10):
        values = NORMALISED @ values
        values[:3] = START[:3]
        values = 0.9 * values + 0.1 * START
    np.testing.assert_allclose(Diffusion(WEIGHTS).run(START, clamp=True), values)


@pytest.mark.parametrize(
    ("form", "gamma"), [("static", 0), ("dynamic", 1), ("adaptive", np.log(3))]
)
def test_the_weights_get_no_gradient(form, gamma):
    rng = torch.Generator().manual_seed(0)
    logits, soft = torch.randn(2, 5, 3, generator=rng)
    adaptive_loss(logits.requires_grad_(), soft.abs(), weight_exponent(form, 200)).backward()
    belief = logits.detach().softmax(1)
    weights = soft.abs() * belief**gamma
    torch.testing.assert_close(logits.grad, (belief * weights.sum(1, keepdim=True) - weights) / 5)
