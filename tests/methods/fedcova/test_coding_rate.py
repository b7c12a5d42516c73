"""FedCova's loss and its gradient, against the formula."""

import math

import pytest
import torch

from fedsift.methods.fedcova import coding_rate
from fedsift.methods.fedcova.coding_rate import CodingRateLoss


@pytest.fixture(autouse=True, params=["as on a CPU", "as on a GPU"])
def both_forms(request, monkeypatch):
    monkeypatch.setattr(coding_rate, "should_avoid_syncs", lambda _: request.param == "as on a GPU")


def obvious_loss(features, memberships, anchors, tolerance):
    rows, dim = memberships.sum(), features.shape[1]
    ridge = tolerance * torch.eye(dim)
    weight = memberships.sum(1, keepdim=True)
    loss = -torch.logdet(features.T @ (features * weight) / rows + ridge + anchors.sum(0)) / 2
    for weights, anchor in zip(memberships.T, anchors, strict=True):
        if size := weights.sum():
            covariance = features.T @ (features * weights[:, None]) / size
            loss = loss + size / (2 * rows) * torch.logdet(covariance + ridge + anchor)
    return loss


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 12, 60])  # fewer and more than the 8 features
def test_value_and_gradient_match_the_formula(rows, soft):
    rng = torch.Generator().manual_seed(rows)
    features = torch.nn.functional.normalize(torch.randn(rows, 8, generator=rng)).requires_grad_()
    memberships = torch.eye(5)[torch.randint(4, (rows,), generator=rng)]  # class 4 has no rows
    if soft:
        memberships = 0.7 * memberships + 0.3 * memberships.roll(1, 0)
        memberships *= 0.1 + torch.rand(rows, 1, generator=rng)
    roots = torch.randn(5, 8, 8, generator=rng)
    anchors = 0.01 * roots @ roots.mT

    fast = CodingRateLoss(anchors, 0.25)(features, memberships)
    slow = obvious_loss(features, memberships, anchors, 0.25)

    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(loss, features)[0] for loss in (fast, slow)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_two_classes_on_their_own_axes_have_a_closed_form():
    features = memberships = torch.eye(2).repeat(3, 1)
    loss = CodingRateLoss(torch.zeros(2, 2, 2), 0.5)(features, memberships)
    assert float(loss) == pytest.approx(math.log(1.5 * 0.5) / 2 - math.log(1.0), abs=1e-6)


@pytest.mark.parametrize("rows", [5, 40])
def test_many_sites_at_once_get_their_own_losses_and_padding_counts_for_nothing(rows):
    rng = torch.Generator().manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(3, rows, 8, generator=rng), dim=2)
    memberships = torch.eye(3)[torch.randint(3, (3, rows), generator=rng)]
    memberships[1, -2:] = 0
    anchors, sizes = 0.1 * torch.rand(3, 8, generator=rng).diag_embed(), [rows, rows - 2, rows]

    fast = CodingRateLoss(anchors, 0.25)(features.requires_grad_(), memberships)
    pairs = zip(features, memberships, sizes, strict=True)
    slow = torch.stack([obvious_loss(z[:n], y[:n], anchors, 0.25) for z, y, n in pairs])

    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)
    weights = torch.tensor([1.0, 2, 3])
    gradients = [torch.autograd.grad(losses @ weights, features)[0] for losses in (fast, slow)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
